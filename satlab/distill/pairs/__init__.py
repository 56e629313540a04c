"""Sentence pairs, for the translation teacher."""
