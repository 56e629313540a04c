"""Move an optimiser's state to and from a checkpoint, however either side is sharded.

A parameter's state is kept under the parameter's name, so that it outlives a change of grouping.
The first shard holds all of its structure. The others hold only their rows of its sharded tensors.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim import Optimizer
from torch.utils._pytree import KeyPath, tree_flatten_with_path, tree_map, tree_map_with_path

from satlab.errors import SatlabError
from satlab.runtime.checkpoints import Content, join_rows
from satlab.training.optimizers import is_built_in
from satlab.training.sharding import local, own_rows, whole

Weights = Mapping[str, Tensor]
STORABLE = (Tensor, torch.nn.Parameter, torch.Size, torch.dtype, int, float, bool, str, type(None))


def optimizer_state(optimizer: Optimizer, weights: Weights, is_leader: bool) -> Content:
    """This rank's part of the optimiser's state, for a checkpoint. Every rank must call this."""
    own = {
        name: _own_part(optimizer.state.get(parameter, {}), parameter, is_leader)
        for name, parameter in weights.items()
    }
    content = {"optimizer": own}
    if not is_built_in(optimizer):
        content["optimizer_rest"] = _rest(optimizer)
        check_storable(content, f"The state of {type(optimizer).__name__}")
    return content


def check_storable(content: Any, owner: str) -> None:
    """Refuse any object with which a checkpoint could be written, but never read."""
    if type(content) in (list, tuple):
        for item in content:
            check_storable(item, owner)
    elif type(content) is dict:
        check_storable([*content, *content.values()], owner)
    elif type(content) not in STORABLE:
        raise SatlabError(
            f"{owner} holds a {type(content).__name__}, which a checkpoint cannot. Use only "
            "tensors, Python's numbers, text, lists, tuples and dicts."
        )


def _own_part(state: Any, parameter: Tensor, is_leader: bool) -> Any:
    def stored(leaf: Any) -> Any:
        return local(leaf) if _is_sharded_like(leaf, parameter) else whole(leaf)

    everything = tree_map(stored, state)  # on every rank, since `whole` is a collective
    if is_leader:
        return everything
    leaves = _by_path(state).items()
    return {path: local(leaf) for path, leaf in leaves if _is_sharded_like(leaf, parameter)}


def _is_sharded_like(leaf: Any, parameter: Tensor) -> bool:
    if not isinstance(leaf, DTensor) or not isinstance(parameter, DTensor):
        return False
    return leaf.shape == parameter.shape and leaf.placements == parameter.placements


def _rest(optimizer: Optimizer) -> Content:
    """The optimiser's state beyond the parameters' own, such as a step size that it adapts."""
    stored = dict(optimizer.state_dict())
    saved = {id(state) for key, state in optimizer.state.items() if isinstance(key, Tensor)}
    if "state" in stored:
        stored["state"] = {
            k: state for k, state in stored["state"].items() if id(state) not in saved
        }
    return stored


@torch.no_grad()
def load_optimizer(optimizer: Optimizer, weights: Weights, shards: Sequence[Content]) -> None:
    layouts: Mapping[str, dict[str, Any]] = {}
    if rest := shards[0].get("optimizer_rest"):
        if any(isinstance(parameter, DTensor) for parameter in weights.values()):
            layouts = _state_after_one_step(optimizer, weights)
        optimizer.load_state_dict(tree_map(lambda leaf: _copy(leaf, weights), rest))
    # Set directly, since `load_state_dict` would cast every tensor to its parameter's type.
    for name, parameter in weights.items():
        pieces = [shard["optimizer"][name] for shard in shards]
        if pieces[0]:
            optimizer.state[parameter] = _restored(pieces, parameter, layouts.get(name, {}))


def _copy(leaf: Any, weights: Weights) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.to(next(iter(weights.values())).device, copy=True)


def _restored(pieces: list[Any], parameter: Tensor, layout: dict[str, Any]) -> Any:
    """`layout` has a tensor that is spread over the ranks as each stored one should be."""

    def restore(keys: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        path = _path(keys)
        rows = [leaf, *(piece[path] for piece in pieces[1:] if path in piece)]
        shape = (sum(map(len, rows)), *leaf.shape[1:]) if leaf.ndim else ()
        like = layout.get(path, parameter if shape == parameter.shape else None)
        if not isinstance(like, DTensor):
            return join_rows(rows).to(parameter.device)
        if _is_sharded_like(like, parameter):
            restored = torch.empty_like(parameter, dtype=leaf.dtype)
            local(restored).copy_(join_rows(rows, own_rows(parameter)))
            return restored
        placements = [Replicate() if place.is_partial() else place for place in like.placements]
        return distribute_tensor(join_rows(rows), like.device_mesh, placements, src_data_rank=None)

    return tree_map_with_path(restore, pieces[0])


def _state_after_one_step(optimizer: Optimizer, weights: Weights) -> dict[str, dict[str, Any]]:
    """Only a step shows how an optimiser spreads its state over the ranks. This one is undone."""
    before = [parameter.clone() for parameter in weights.values()]
    for parameter in weights.values():
        parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    for parameter, values in zip(weights.values(), before, strict=True):
        parameter.copy_(values)
        parameter.grad = None
    return {name: _by_path(optimizer.state.get(weight, {})) for name, weight in weights.items()}


def _by_path(state: Any) -> dict[str, Any]:
    return {_path(keys): leaf for keys, leaf in tree_flatten_with_path(state)[0]}


def _path(keys: KeyPath) -> str:
    """A key of the state's own dict is its own path."""
    first, *inner = keys
    return "".join(map(str, [getattr(first, "key", first), *inner]))
