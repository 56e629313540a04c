"""Save what plug-ins learn outside their `state_dict`, and refuse what cannot be saved."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from satlab.errors import SatlabError
from satlab.model.holdings import SHARED, joined, unchanged
from satlab.model.state import (
    CLASS,
    DELETED,
    State,
    changes,
    is_loadable,
    is_same,
    load_state,
    snapshot,
)
from satlab.runtime.checkpoints import Checkpoint
from satlab.runtime.world import World
from satlab.training.weights import load_weights


class PluginState:
    """Follows a model or an objective, from the moment when it is built.

    What cannot be saved must be a cache: the first step may fill it, and no later one may change
    it. Every rank has its own state, and must make the same calls.
    """

    def __init__(self, root: nn.Module, part: str, world: World) -> None:
        self._root, self._part, self._world = root, part, world
        self._new = snapshot(root)
        self._loaded: State = {}
        self._after_first_step: State | None = None

    def load(self, checkpoint: Checkpoint) -> None:
        """Load the weights too. With another number of ranks, all take the leader's state."""
        by_rank = checkpoint.metadata.get("state", {}).get(self._part, [{}])
        self._loaded = by_rank[self._world.rank if len(by_rank) == self._world.size else 0]
        load_state(self._root, self._loaded)  # first, since a buffer may have changed its shape
        load_weights(self._root, checkpoint, self._part, {joined(*key) for key in self._loaded})

    def learnt(self) -> State:
        """What a new model lacks of this one. Call it at the end of a step."""
        now = snapshot(self._root)
        if self._after_first_step is None:
            self._after_first_step = now
        changed = changes(self._new, now)
        caches = {
            key
            for key, stored in changed.items()
            if not is_loadable(key, stored, self._new) and not self._is_extra_state(key[0])
        }
        moving = changes(self._after_first_step, now)
        for path, name in moving:
            is_in_new_holder = (path, CLASS) not in self._new and not self._is_extra_state(path)
            if (path, name) in caches or is_in_new_holder:
                first = self._after_first_step.get((path, name), DELETED)
                if not is_same(first, moving[path, name], as_cache=True):
                    raise SatlabError(self._refusal(path, name))
        # What a part notes beside a cache, such as its length, would be untrue without the cache.
        beside_cache = {path for path, _ in caches}
        return {
            key: stored
            for key, stored in changed.items()
            if is_loadable(key, stored, self._new)
            and (key[0] not in beside_cache or key in moving or key in self._loaded)
        }

    def by_rank(self) -> list[State]:
        """One state stands for all, where the ranks agree."""
        leaders, *others = self._world.gather_objects(self.learnt())
        for other in others:
            if other.keys() != leaders.keys() or not is_same(
                [*other.values()], [*leaders.values()]
            ):
                return [leaders, *others]
        return [leaders]

    @contextmanager
    def as_saved(self) -> Iterator[None]:
        """All ranks hold the state that `eval` would load. Training then goes on from its own."""
        own = self.learnt()
        with unchanged(self._root):
            leaders = self._world.from_leader(lambda: own)
            if not self._world.is_leader:
                load_state(self._root, leaders)
            yield

    def _is_extra_state(self, path: str) -> bool:
        """Whether a module around it has `get_extra_state`, and so answers for its own state."""
        return any(
            type(module).get_extra_state is not nn.Module.get_extra_state
            and f"{path}.".removeprefix(f"{SHARED}.").startswith(joined(name, ""))
            for name, module in self._root.named_modules()
        )

    def _refusal(self, path: str, name: str) -> str:
        if path.startswith(SHARED):
            return (
                f"{joined(path, name).removeprefix(f'{SHARED}.')} changes in training. It belongs "
                "to a class, a function or a file, so no checkpoint holds it, and other runs would "
                "share it. Keep it on `self`, or report it with `log_value`."
            )
        return (
            f"The {self._part}'s {joined(path, name)} changes in training, and a checkpoint cannot "
            "hold it. Keep tensors, numbers, lists or dicts, make any helper object in the "
            "constructor, or define get_extra_state and set_extra_state."
        )
