"""An H100 whose tensors have a shape, a type and a device, and no values."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    total_memory=85 * 10**9,
    multi_processor_count=132,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    regs_per_multiprocessor=65_536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
    shared_memory_per_multiprocessor=228 * 1024,
)
aten = torch.ops.aten
_overrides = torch.library.Library("aten", "IMPL")

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]


def pretend_h100() -> None:
    """For the rest of this process."""
    cuda: Any = torch.cuda
    cuda._lazy_init = lambda: None
    cuda.current_device = lambda: 0
    cuda.get_device_properties = lambda *_: H100
    cuda.is_bf16_supported = lambda *_, **__: True
    cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.autograd.set_multithreading_enabled(False)
    _overrides.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """An H100 prefers cuDNN in bf16. Without CUDA, torch would form all the scores instead."""
    if attn_mask is not None:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype)
        attn_mask = attn_mask.expand(*q.shape[:3], k.shape[2])
    fused = aten._scaled_dot_product_cudnn_attention
    if q.dtype != torch.bfloat16 or not torch.backends.cuda.cudnn_sdp_enabled():
        fused = aten._scaled_dot_product_efficient_attention
        if enable_gqa:
            k, v = (z.repeat_interleave(q.shape[1] // z.shape[1], dim=1) for z in (k, v))
    return fused(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


class FakeGpu:
    """Within it, tensors are fake. It tracks the memory that they would take."""

    def __init__(self) -> None:
        # Not a subclass, since FlexAttention looks its rule up by the mode's exact type.
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        vars(self._mode)["dispatch"] = self._dispatch
        self.bytes = self.peak_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._observers: list[Observer] = []
        self._depth, self._exits = 0, ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(patch.object(nn.Module, "_apply", _replace_tensors))
        self._exits.enter_context(self._mode)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """`observer` gets each operator, its arguments and its result."""
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def _dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._depth += 1  # shapes are often worked out through further operators
        try:
            result = FakeTensorMode.dispatch(self._mode, func, types, args, kwargs or {})
        finally:
            self._depth -= 1
        if not self._depth and result is not NotImplemented:
            for tensor in tensors_in(result):
                self._track(tensor.untyped_storage())
            for observer in self._observers:
                observer(func, args, kwargs or {}, result)
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())

    def _count(self, change: int) -> None:
        self.bytes += change
        self.peak_bytes = max(self.peak_bytes, self.bytes)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _replace_tensors(
    module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    """Stands in for what `Module.to` does, which cannot swap fake tensors."""
    for owner in module.modules() if recurse else [module]:
        for name, old in owner.named_parameters(recurse=False):
            setattr(owner, name, nn.Parameter(change(old.detach()), old.requires_grad))
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, change(buffer))
    return module
