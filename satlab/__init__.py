"""Controlled pretraining experiments. docs/python.md explains this interface."""

from typing import TYPE_CHECKING, Any

from satlab.errors import SatlabError
from satlab.version import __version__

if TYPE_CHECKING:
    from satlab.api import compare, curves, results, train, verdicts

__all__ = ["SatlabError", "__version__", "compare", "curves", "results", "train", "verdicts"]


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that `satlab.model` needs torch alone."""
    if name not in __all__:
        raise AttributeError(f"module 'satlab' has no attribute {name!r}")
    from satlab import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
