"""Plug-ins of each kind, sound and faulty, as a researcher might write them."""

import torch
import torch.nn.functional as F
from torch import nn

from satlab.model import Cost, FeedForward, Mixer, Residual, ValueAccess


class Gelu(FeedForward):
    def __init__(self, spec, index, dropout=0.0):
        super().__init__(spec, index)
        up, down = nn.Linear(spec.d_model, self.d_ff), nn.Linear(self.d_ff, spec.d_model)
        self.layers = nn.Sequential(up, nn.GELU(), nn.Dropout(dropout), down)
        self.register_buffer("offset", 0.1 * torch.randn(spec.d_model), persistent=False)

    def forward(self, x):
        return self.layers(x + self.offset)


class Projected(ValueAccess):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.proj = nn.Linear(spec.head_dim, spec.head_dim, bias=False)

    def before(self, x, v, v_first):
        return v + self.proj(v_first)


class LayerScale(Residual):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.scale = nn.Parameter(torch.zeros(spec.d_model))

    def forward(self, x, branch):
        return x + self.scale * branch


class PlainAttention(Mixer):
    """`full` without QK-norm, from the public interface alone."""

    has_values = True

    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.heads = [spec.heads, spec.kv_heads, spec.kv_heads]
        self.qkv = nn.Linear(spec.d_model, sum(self.heads) * spec.head_dim, bias=False)
        self.out = nn.Linear(spec.d_model, spec.d_model, bias=False)

    def forward(self, x, context, v_first, cache):
        q, k, own = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)
        q, k = context.rotate(q), context.rotate(k)
        v = own if v_first is None else self.values.before(x, own, v_first)
        if cache is not None:
            cache.setdefault("seen", []).append((k, v))
            k, v = (torch.cat(pieces, dim=1) for pieces in zip(*cache["seen"], strict=True))
        q, k, v = (z.transpose(1, 2) for z in (q, k, v))
        heads = F.scaled_dot_product_attention(q, k, v, context.mask(), enable_gqa=True)
        heads = heads.transpose(1, 2)
        heads = heads if v_first is None else self.values.after(x, heads, v_first)
        return self.out(heads.flatten(2)), own


class ShortAttention(Mixer):
    """Attention over a window, on the run's fast path."""

    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.qkv = nn.Linear(spec.d_model, 3 * spec.d_model, bias=False)
        self.out = nn.Linear(spec.d_model, spec.d_model, bias=False)
        nn.init.zeros_(self.out.weight)  # which must not hide a wrong kernel

    def mix(self, x, context):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.spec.heads, -1)).unbind(2)
        return self.out(context.attend(q, k, v, window=9).flatten(2))


class WithCpuTensor(ShortAttention):
    def mix(self, x, context):
        return super().mix(x * torch.ones(x.shape[-1]), context)


class WithCopyFromHost(ShortAttention):
    def mix(self, x, context):
        return super().mix(x * torch.ones(x.shape[-1]).to(x.device), context)


class WithGraphBreak(ShortAttention):
    def mix(self, x, context):
        y = super().mix(x, context)
        torch._dynamo.graph_break()
        return 2 * y


class Faulty(Mixer):
    """A mean over the document so far, with one fault."""

    def __init__(self, spec, index, fault=None):
        super().__init__(spec, index)
        self.fault, self.out = fault, nn.Linear(spec.d_model, spec.d_model, bias=False)
        if fault == "gradients":
            self.unused = nn.Parameter(torch.ones(1))

    @classmethod
    def count(cls, spec, index, seq_len, fault=None):
        vectors = int(fault in ("counts", "gradients"))
        return Cost(matrices=spec.d_model**2, vectors=vectors, work=6 * spec.d_model)

    def mix(self, x, context):
        if self.fault == "documents":
            return self.reference(x)
        if self.fault == "compile" and x.sum().item() == 0:
            return x
        if self.fault == "bf16" and torch.is_autocast_enabled("cpu"):
            x = x * (context.positions[:, None] / 20).exp()
        mask = context.mask()[:, 0].to(x.dtype)
        mask = torch.ones_like(mask) if self.fault == "causal" else mask
        scale = {"lengths": 1 + 1 / x.shape[1], "reference": 1.01}.get(self.fault, 1)
        return self.out(scale * mask @ x / mask.sum(-1, keepdim=True))

    def forward(self, x, context, v_first, cache):
        if self.fault == "cache" and cache is not None:
            x = 2 * x
        if self.fault == "recompute" and self.training:
            self.calls = getattr(self, "calls", 0) + 1
            x = self.calls * x
        if self.fault == "batches" and self.training:
            x = len(x) * x
        return super().forward(x, context, v_first, cache)

    def reference(self, x):
        return self.out(x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None])


class Convolved(Mixer):
    def __init__(self, spec, index, groups):
        super().__init__(spec, index)
        self.conv = nn.Conv1d(spec.d_model, spec.d_model, 4, groups=groups, bias=False)

    def mix(self, x, context):
        return self.conv(F.pad(x.mT, (3, 0))).mT


class LeakyChunks(Mixer):
    """From its second chunk on, which it does not declare."""

    def mix(self, x, context):
        first, *later = x.split(64, dim=1)
        return torch.cat([first, *(chunk + chunk.mean(1, keepdim=True) for chunk in later)], dim=1)


class IdleReference(Projected):
    def reference(self, x):
        return x


class Crashing(Mixer):
    def mix(self, x, context):
        return x @ x


class NoPart(nn.Module):
    pass
