"""Masked attention through FlexAttention, which skips the tiles that a mask hides."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from satlab.kernels.tensors import as_operand
from satlab.model.kernels import AttentionKernel, KeyRange, Selection, Visible
from satlab.model.layers import pad_time

TILE = 128
MAX_COMPILATIONS = 1024  # each mixer and shape of a sweep takes one, and torch allows only 8

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def flex(q: Tensor, k: Tensor, v: Tensor, visible: Visible, scale: float | None) -> Tensor:
    """Attend to the visible keys with FlexAttention. A query that sees no key gets zeros."""
    if torch.compiler.is_compiling():
        return _attend(q, k, v, visible, scale)
    # FlexAttention forms every score unless it is compiled, so this is compiled even in eager runs.
    with torch._dynamo.config.patch(
        recompile_limit=MAX_COMPILATIONS, accumulated_recompile_limit=MAX_COMPILATIONS
    ):
        return _compiled()(q, k, v, visible, scale)


@cache
def _compiled() -> AttentionKernel:
    return torch.compile(_attend, dynamic=False, fullgraph=True)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Visible, scale: float | None) -> Tensor:
    time, size = q.shape[1], v.shape[-1]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    # With whole tiles, every length takes the same kernel and no index runs out of bounds.
    q, k, v = (pad_time(as_operand(z), 0, -z.shape[1] % TILE).transpose(1, 2) for z in (q, k, v))
    mask = block_mask(visible, len(q), q.shape[2], k.shape[2], q.shape[1] // k.shape[1])
    heads = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)
    return heads.transpose(1, 2)[:, :time, :, :size]


def block_mask(visible: Visible, batch: int, queries: int, keys: int, group: int) -> BlockMask:
    """Build the mask from each tile's bounds. torch's own builder would evaluate every pair.

    `queries` and `keys` are whole tiles, and `group` heads share each key-value head.
    """

    def filled(bound: Tensor, length: int, value: int) -> Tensor:
        return F.pad(bound.int().expand(batch, -1), (0, length - bound.shape[1]), value=value)

    ranges = [
        KeyRange(filled(oldest, queries, keys), filled(newest, queries, -1))
        for oldest, newest in visible.ranges
    ]
    partial, full = _tiles(ranges, keys)
    selection = visible.selection
    if selection is not None:
        chosen = F.pad(
            selection.chosen.to(torch.int8), (0, 0, 0, -selection.chosen.shape[2] % TILE)
        )
        selection = Selection(chosen, filled(selection.slots, keys, 0))
        partial, full = partial | full, torch.zeros_like(full)
    return BlockMask(
        (queries, keys),
        *_listed(partial),
        *_listed(full),
        *_listed(partial.mT),
        *_listed(full.mT),
        BLOCK_SIZE=(TILE, TILE),
        mask_mod=_rule(ranges, selection, group),
    )


def _tiles(ranges: list[KeyRange], keys: int) -> tuple[Tensor, Tensor]:
    """The tiles that are partly and wholly visible, as [batch, 1, query tiles, key tiles]."""
    first = torch.arange(0, keys, TILE, device=ranges[0].oldest.device)
    last = first + TILE - 1
    touched = full = torch.zeros_like(first, dtype=torch.bool)
    for bounds in ranges:
        oldest, newest = (bound.unflatten(1, (1, -1, 1, TILE)) for bound in bounds)
        touched = touched | ((oldest <= last[:, None]) & (first[:, None] <= newest)).any(-1)
        full = full | ((oldest <= first[:, None]) & (last[:, None] <= newest)).all(-1)
    return touched & ~full, full


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """The number of marked tiles in each row, and the row's columns with the marked ones first."""
    marks = tiles.to(torch.int32, memory_format=torch.contiguous_format)
    columns = marks.argsort(dim=-1, descending=True, stable=True)
    return marks.sum(-1, dtype=torch.int32), columns.to(torch.int32).contiguous()


def _rule(ranges: list[KeyRange], selection: Selection | None, group: int) -> MaskRule:
    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = key < 0
        for oldest, newest in ranges:
            seen = seen | ((oldest[row, query] <= key) & (key <= newest[row, query]))
        if selection is None:
            return seen
        return seen & (selection.chosen[row, head // group, query, selection.slots[row, key]] > 0)

    return is_visible
