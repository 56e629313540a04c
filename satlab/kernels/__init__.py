"""The fast kernels of a GPU. `checks/kernels.py` holds each to its plain form."""
