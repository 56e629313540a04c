"""Train the stages of a distillation, as runs like any other."""
