"""The report of a study that `satlab distill` made."""
