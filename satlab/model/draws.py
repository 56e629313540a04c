"""Seed the global generators that a plug-in may draw from: torch's, Python's and NumPy's."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

SEEDS_TO_TRY = 16

Result = TypeVar("Result")


def named_seed(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8])


def seed_generators(seed: int) -> None:
    """Seed torch's generators on every device, and Python's and NumPy's."""
    torch.manual_seed(seed)
    seed_host(seed)


@contextmanager
def global_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for a while. A GPU's is included if it is `device`."""
    with torch.random.fork_rng(_gpus(device)), host_at(host_state()):
        torch.default_generator.manual_seed(seed)
        for gpu in _gpus(device):
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        seed_host(seed)
        yield


def under_seeds(
    function: Callable[..., Result], device: torch.device | None = None
) -> Iterator[Callable[..., Result]]:
    """Yields `function` under one seed, and under further ones if it turns out to draw."""
    has_drawn = False

    def states() -> list[Any]:
        of_gpus = [torch.cuda.get_rng_state(gpu).tolist() for gpu in _gpus(device)]
        return [torch.get_rng_state().tolist(), of_gpus, host_state()]

    def seeded(seed: int, *arguments: Any) -> Result:
        nonlocal has_drawn
        with global_seed(seed, device):
            before = states()
            result = function(*arguments)
            has_drawn = has_drawn or states() != before
        return result

    for seed in range(SEEDS_TO_TRY):
        yield partial(seeded, seed)
        if not has_drawn:
            return


def _gpus(device: torch.device | None) -> list[torch.device]:
    return [device] if device and device.type == "cuda" else []


# The host's generators are Python's and NumPy's, which torch's own tools know nothing of.


def seed_host(seed: int) -> None:
    """All three use one algorithm, so each gets its own seed, or they would draw alike."""
    random.seed(named_seed(seed, "python"))
    if numpy := _numpy():
        numpy.random.seed(divmod(named_seed(seed, "numpy"), 2**32))


def host_state() -> tuple[Any, Any]:
    """Return the state of Python's and NumPy's generators, as values that can be compared."""
    if not (numpy := _numpy()):
        return random.getstate(), None
    state = numpy.random.get_state(legacy=False)
    state["state"] = {key: numpy.array(value).tolist() for key, value in state["state"].items()}
    return random.getstate(), state


@contextmanager
def host_at(state: tuple[Any, Any]) -> Iterator[None]:
    """Put Python's and NumPy's generators in an earlier `host_state` for a while."""
    before = host_state()
    _set_host(*state)
    try:
        yield
    finally:
        _set_host(*before)


def _set_host(of_python: Any, of_numpy: Any) -> None:
    random.setstate(of_python)
    if of_numpy:
        _numpy().random.set_state(of_numpy)


def _numpy() -> Any:
    """An exported model must run without NumPy. Where it is installed, torch has imported it."""
    return sys.modules.get("numpy")
