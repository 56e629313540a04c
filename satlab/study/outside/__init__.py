"""Verdicts for the runs of any trainer, from a table of their results."""
