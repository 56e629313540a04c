"""Watch or change modules' outputs for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

Key = TypeVar("Key")


@contextmanager
def on_outputs(modules: Mapping[Key, nn.Module], hook: Callable[[Key, Any], Any]) -> Iterator[None]:
    """`hook` gets a module's key and output. Unless it returns None, that replaces the output."""

    def call(key: Key, _module: nn.Module, _inputs: object, output: Any) -> Any:
        return hook(key, output)

    with ExitStack() as stack:
        for key, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(call, key)))
        yield


@contextmanager
def recorded_outputs(modules: Mapping[Key, nn.Module]) -> Iterator[dict[Key, Tensor]]:
    """Yields a dict that fills with a copy of each module's output, in the order of their calls.

    Of a pair, such as a mixer returns, the first is kept.
    """
    outputs: dict[Key, Tensor] = {}

    def keep(key: Key, output: Any) -> None:
        outputs[key] = (output[0] if isinstance(output, tuple | list) else output).clone()

    with on_outputs(modules, keep):
        yield outputs
