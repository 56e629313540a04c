"""Checks of a model, its plug-ins, its kernels and its machine, before and after a run."""
