"""The fast kernels of a GPU, and the check that holds each to its plain form."""
