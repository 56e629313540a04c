"""The version, apart from the package's root, which imports the Python interface."""

__version__ = "0.2.0"
