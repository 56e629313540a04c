"""Rehearse the GPU path on a machine that has no GPU."""
