"""The entropy and the logits of attention, which the fused kernel never forms."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class AttentionWatch(TorchFunctionMode):
    """Sees every call of torch's fused attention, and so any mixer that uses it, plug-ins too."""

    def __init__(self) -> None:
        super().__init__()
        self._entropies: list[Tensor] = []
        self._largest: list[Tensor] = []

    def take(self) -> tuple[float, float]:
        """A query's mean entropy in nats, and the largest logit, both since the last call."""
        entropies, largest, self._entropies, self._largest = self._entropies, self._largest, [], []
        if not entropies:
            return math.nan, math.nan
        return torch.cat(entropies).mean().item(), torch.stack(largest).max().item()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            with torch.autocast(next(iter(args or kwargs.values())).device.type, enabled=False):
                self._record(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _record(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        shape = (*query.shape[:-1], key.shape[-2])
        if attn_mask is None:
            attn_mask = torch.ones(shape[-2:], dtype=torch.bool, device=query.device)
            attn_mask = attn_mask.tril() if is_causal else attn_mask
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        group = query.shape[-3] // key.shape[-3]
        for head, bias in enumerate(attn_mask.expand(shape).unbind(-3)):  # to bound the memory
            q, k = query.select(-3, head).float(), key.select(-3, head // group).float()
            logits = q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias
            logits = logits[q.any(-1)]  # a query of zeros pads a chunk
            if len(logits):
                self._entropies.append(torch.special.entr(logits.softmax(-1)).sum(-1))
                self._largest.append(logits.max())
