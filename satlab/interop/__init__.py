"""Models from Hugging Face, and to it. docs/huggingface.md explains this interface."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from satlab.interop.value_gates import add_value_gates, load_gated_model

__all__ = ["add_value_gates", "load_gated_model"]


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that commands start without torch and Transformers."""
    if name not in __all__:
        raise AttributeError(f"module 'satlab.interop' has no attribute {name!r}")
    from satlab.interop import value_gates

    return getattr(value_gates, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
