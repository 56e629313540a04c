"""Turn what plug-ins hold into tensors and plain values, and put it back.

A `state_dict` has only parameters and persistent buffers. A part may also learn in any other
buffer, in a number, a list or a generator of its own, and is another model without them.
"""

import inspect
import io
import itertools
import random
import sys
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from satlab.model.holdings import (
    CONTAINERS,
    SHARED,
    attributes,
    find_holders,
    generator_state,
    numpy_kind,
    set_attribute,
    wrapped_by,
)

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)
}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}

# A plain value, or a dict with a `kind`, its `content`, and a `number` that shows what is shared.
Stored = Any
# By a holder's path and an attribute's name. The attribute `CLASS` names the holder's class.
State = dict[tuple[str, str], Stored]
CLASS = "__class__"
DELETED = {"kind": "deleted", "content": None}
CHANGE_COUNT = itertools.count()


def snapshot(root: nn.Module) -> State:
    """A copy, on the CPU, of all that the plug-ins in `root` hold."""
    holders = find_holders(root)[0]
    paths = {id(module): path for path, module in root.named_modules()}
    paths |= {id(holder): path for path, holder in holders.items()}
    writer, state = _Writer(paths, _device_of(root)), {}
    for path, holder in holders.items():
        state[path, CLASS] = type(holder).__name__
        for name, value in attributes(holder).items():
            stored = writer.write(value)
            if name in getattr(holder, "_buffers", ()):
                is_persistent = name not in holder._non_persistent_buffers_set
                stored = {"kind": "buffer", "content": [is_persistent, stored]}
            state[path, name] = stored
    return state


def changes(before: State, now: State) -> State:
    """What differs in the holders that both have. A new holder shows in the one that holds it."""
    return {
        key: now.get(key, DELETED)
        for key in before | now
        if (key[0], CLASS) in before
        and (key[0], CLASS) in now
        and not is_same(before.get(key, DELETED), now.get(key, DELETED))
    }


def is_same(before: Stored, now: Stored, as_cache: bool = False) -> bool:
    """With `as_cache`, a dict may gain keys, and one pass's activation may replace another's."""
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        if (before.shape, before.dtype) != (now.shape, now.dtype):
            return False
        return bool(((before == now) | (before.isnan() & now.isnan())).all())
    if isinstance(before, dict) and isinstance(now, dict):
        if before["kind"] != now["kind"]:
            return False
        if as_cache and before["kind"] == "activation":
            return True
        if as_cache and before["kind"] in MAPPINGS:
            return is_same(before["content"], now["content"][: len(before["content"])], as_cache)
        return is_same(before["content"], now["content"], as_cache)
    if isinstance(before, list) and isinstance(now, list):
        pairs = zip(before, now, strict=False)
        return len(before) == len(now) and all(is_same(*pair, as_cache) for pair in pairs)
    return type(before) is type(now) and repr(before) == repr(now)  # so that NaN equals itself


def is_loadable(key: tuple[str, str], stored: Stored, new: State) -> bool:
    """Whether it can be put into a model whose snapshot is `new`."""
    if key[0].startswith(SHARED) or key[1] == CLASS:
        return False
    if isinstance(stored, list):
        return all(is_loadable(key, item, new) for item in stored)
    if not isinstance(stored, dict):
        return True
    if stored["kind"] == "holder":
        return (stored["content"], CLASS) in new
    return stored["kind"] != "opaque" and is_loadable(key, stored["content"], new)


def load_state(root: nn.Module, state: State) -> list[Tensor]:
    """Returns the new tensors that belong on the model's device, wherever that moves."""
    holders = dict(root.named_modules()) | find_holders(root)[0]
    reader = _Reader(holders, _device_of(root))
    for (path, name), stored in state.items():
        holder, kind = holders[path], stored["kind"] if isinstance(stored, dict) else None
        if kind == "deleted":
            if hasattr(holder, name):
                delattr(holder, name)
        elif kind == "buffer":
            is_persistent, value = stored["content"]
            vars(holder).pop(name, None)
            holder.register_buffer(name, reader.read(value), is_persistent)
        else:
            set_attribute(holder, name, reader.read(stored))
    return reader.on_device


def _device_of(root: nn.Module) -> torch.device:
    return next(root.parameters(), torch.empty(0)).device


class _Writer:
    def __init__(self, paths: dict[int, str], device: torch.device) -> None:
        self.paths, self.device = paths, device
        self.seen: dict[int, tuple[int, Any]] = {}  # It keeps each value, so no id is used twice.
        self.open: set[int] = set()

    def write(self, value: Any) -> Stored:
        if type(value) in PLAIN:
            return value
        if id(value) in self.paths:
            return {"kind": "holder", "content": self.paths[id(value)]}
        if id(value) in self.open:
            return {"kind": "opaque", "content": "a container that holds itself"}
        number, _ = self.seen.setdefault(id(value), (len(self.seen), value))
        self.open.add(id(value))
        kind, content = self.describe(value)
        self.open.remove(id(value))
        return {"kind": kind, "content": content, "number": number}

    def describe(self, value: Any) -> tuple[str, Any]:
        name = type(value).__name__
        if type(value) in (Tensor, nn.Parameter) and not value.is_meta:
            values = value.detach().to_dense().to("cpu", copy=True)
            return "activation" if value.grad_fn else name, [value.device == self.device, values]
        if state := generator_state(value):
            device = value.device if isinstance(value, torch.Generator) else None
            return "generator", [numpy_kind(value), device, self.write(state[0]())]
        if numpy_kind(value) and getattr(value, "dtype", None) and value.dtype.kind in "biuf":
            return "numpy", [name == "ndarray", value.dtype.name, torch.tensor(value.copy())]
        if isinstance(value, CONTAINERS):
            return self.describe_container(value)
        if isinstance(value, Tensor):  # Its values are elsewhere. Its version counts changes.
            return "opaque", [name, id(value), value._version]
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return "opaque", self.place_of(value)
        if inner := wrapped_by(value):  # A pass may make the same function anew.
            return "opaque", [self.write(item) for item in inner]
        return "opaque", [name, id(value) if hasattr(value, "__dict__") else repr(value)]

    def place_of(self, iterator: Iterator[Any]) -> Stored:
        """A value that changes whenever the iterator moves."""
        if isinstance(iterator, itertools.count):
            return repr(iterator)
        if inspect.isgenerator(iterator) and not iterator.gi_suspended:
            return inspect.getgeneratorstate(iterator)
        if type(iterator).__module__ in ("builtins", "itertools"):
            # What pickle would save of it includes its place. Python 3.12 deprecates some of that.
            with suppress(TypeError), warnings.catch_warnings(action="ignore"):
                return self.write(iterator.__reduce__())
        return next(CHANGE_COUNT)  # Nothing shows whether it has moved, so it may have.

    def describe_container(self, value: Any) -> tuple[str, Any]:
        """The content begins with what the container's constructor needs."""
        name = type(value).__name__
        if isinstance(value, dict):
            factory = getattr(value, "default_factory", None)
            pairs = [[self.write(key), self.write(item)] for key, item in value.items()]
            if type(value) in MAPPINGS.values() and factory in (None, *FACTORIES.values()):
                return name, [factory and factory.__name__, *pairs]
            return "opaque", pairs
        items = [self.write(item) for item in value]
        if type(value) in SEQUENCES.values():
            return name, [getattr(value, "maxlen", None), *items]
        if fields := getattr(value, "__match_args__", None):
            return "namedtuple", [[name, *fields], *items]
        return "opaque", items


class _Reader:
    def __init__(self, holders: dict[str, Any], device: torch.device) -> None:
        self.holders, self.device = holders, device
        self.made: dict[int, Any] = {}
        self.on_device: list[Tensor] = []

    def read(self, stored: Stored) -> Any:
        if not isinstance(stored, dict):
            return stored
        if stored["kind"] == "holder":
            return self.holders[stored["content"]]
        if stored["number"] not in self.made:
            self.made[stored["number"]] = self.make(stored["kind"], *stored["content"])
        return self.made[stored["number"]]

    def make(self, kind: str, option: Any, *content: Any) -> Any:
        if kind in ("Tensor", "activation", "Parameter"):
            tensor = content[0].to(self.device if option else "cpu", copy=True)
            if kind == "Parameter":  # of a module that the optimiser does not know
                tensor = nn.Parameter(tensor, requires_grad=False)
            if option:
                self.on_device.append(tensor)
            return tensor
        if kind == "numpy":
            array = content[1].numpy().astype(content[0])
            return array if option else array[()]
        if kind == "generator":
            return _generator(option, content[0], self.read(content[1]))
        if kind in MAPPINGS:
            found = {self.read(key): self.read(item) for key, item in content}
            if kind == "defaultdict":
                return defaultdict(FACTORIES.get(option), found)
            return MAPPINGS[kind](found)
        items = [self.read(item) for item in content]
        if kind == "namedtuple":
            return namedtuple(option[0], option[1:])(*items)
        return deque(items, option) if kind == "deque" else SEQUENCES[kind](items)


def _generator(of_numpy: str | None, device: torch.device | None, state: Any) -> Any:
    if device:
        if device.type == "cuda" and not torch.cuda.is_available():
            return torch.Generator()  # A GPU's state means nothing to a CPU's generator.
        return torch.Generator(device.type).set_state(state.cpu())
    if not of_numpy:
        generator = random.Random()
        generator.setstate(state)
        return generator
    module = sys.modules["numpy"].random
    kinds = {kind.__name__: kind for kind in module.BitGenerator.__subclasses__()}
    kind = module.Generator if of_numpy == "Generator" else module.RandomState
    made = kind(kinds[state["bit_generator"]]())
    if access := generator_state(made):
        access[1](state)
    return made
