"""Measure a whole model's parameters, FLOPs and activations, by running it."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from satlab.errors import SatlabError
from satlab.model.anatomy import body_roles, embedding_names, skeleton
from satlab.model.draws import global_seed
from satlab.model.reports import Reports
from satlab.model.whole import WholeModel
from satlab.spec.costs import Cost
from satlab.spec.model import ModelSpec
from satlab.spec.roles import Role
from satlab.spec.whole import Measures

META_FROM_PARAMS = 10**8  # A larger model would take a CPU minutes, so it is tried without values.


@lru_cache(maxsize=1024)
def count_parameters(spec: ModelSpec) -> tuple[list[int], Counter[Role]]:
    """The size of each embedding, and the number of other parameters in each role."""
    module, sizes = skeleton(spec), Counter[Role]()
    for name, role in body_roles(module, spec).items():
        sizes[role] += module.get_parameter(name).numel()
    return [module.get_parameter(name).numel() for name in embedding_names(spec)], sizes


@lru_cache(maxsize=256)
def measure(spec: ModelSpec) -> Measures:
    embeddings, sizes = count_parameters(spec)
    if sum(embeddings) + sizes.total() >= META_FROM_PARAMS:
        with suppress(SatlabError):  # Its control flow may need values.
            return _measure_without_values(spec)
    model = WholeModel(spec)
    try:
        return _measure(model)
    except SatlabError:
        if not torch.cuda.is_available():
            raise
    return _measure(model.cuda())  # Its kernels may run nowhere else.


def _measure_without_values(spec: ModelSpec) -> Measures:
    model = WholeModel(spec, device="meta")
    with suppress(SatlabError):
        return _measure(model)
    return _measure(model.bfloat16())  # The grouped product of experts takes no other type here.


def _measure(model: WholeModel) -> Measures:
    spec = model.spec
    assert spec.whole
    length, (embeddings, sizes) = spec.whole.seq_len, count_parameters(spec)
    # Training may drop layers at random, or add a head of its own, so the dearer mode counts.
    passes = {training: _Pass(model, length, training) for training in (True, False)}
    training = max(passes, key=lambda mode: passes[mode].flops)
    whole, half = passes[training], _Pass(model, max(1, length // 2), training)

    roles = body_roles(model.module, spec)
    matrices = [model.module.get_parameter(name) for name, role in roles.items() if role.matrix]
    body = Cost(
        matrices=sum(matrix.numel() for matrix in matrices),
        vectors=sum(size for role, size in sizes.items() if not role.matrix),
        inactive=round(sum(map(whole.unused, matrices))),
        # The average token has half the context behind it, as for a plug-in part.
        masked_work=max(0, whole.flops - half.flops),
        memory=passes[True].kept_bytes // length,
    )
    work = whole.flops - 6 * max(embeddings, default=0) - body.flops
    with model.probing() as tokens, torch.enable_grad():
        model.train().own_logits(tokens, reports=(reports := Reports()))
    losses = [report.by_token for _, report in reports.by_layer]
    return Measures(
        embeddings=tuple(sorted(embeddings, reverse=True)),
        embedding_names=tuple(sorted(embedding_names(spec))),
        body=replace(body, work=work),
        blocks=tuple(model.block_names),
        scalars=tuple(name for name, own in model.module.named_parameters() if not own.ndim),
        has_head=model.has_head,
        takes_documents=model.takes_documents,
        has_aux_loss=bool(losses),
        takes_single_rows=any(loss.stride(0) == 0 for loss in losses),
    )


class _Pass(TorchDispatchMode):
    """Counts one forward pass. The backward pass does each product that it needs twice more."""

    def __init__(self, model: WholeModel, length: int, training: bool) -> None:
        super().__init__()
        self.length, self.total = length, 0
        self.work: Counter[int] = Counter()  # of each storage's products with activations
        self.shared_work: Counter[int] = Counter()  # of its products that no token enters
        self.kept: dict[int, int] = {}
        self.alive: list[Any] = []  # so that no two storages have the same address
        weights = {_storage(weight) for weight in model.parameters()}

        def keep(tensor: Tensor) -> None:
            if _storage(tensor) not in weights:
                self.alive.append(tensor.untyped_storage())
                as_float32 = 2 if tensor.dtype == torch.bfloat16 else 1
                self.kept[_storage(tensor)] = as_float32 * tensor.untyped_storage().nbytes()

        with (
            global_seed(0, model.device),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
            # Either library would run a whole recurrent layer as one call that has no formula.
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            torch.backends.cudnn.flags(enabled=False),
        ):
            tokens = torch.randint(model.spec.vocab_size, (1, length), device=model.device)
            self.of_tokens = {_storage(tokens)}  # the storages whose values follow from them
            with self:
                model.train(training).own_logits(tokens)
        self.flops, self.kept_bytes = round(self.total / length), sum(self.kept.values())
        self.alive.clear()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        flops = _forward_flops(func, args, kwargs or {}, result)
        self.total += flops * (3 if any(tensor.requires_grad for tensor in tensors) else 1)
        inputs = set(map(_storage, tensors))
        made = {_storage(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)}
        if inputs & self.of_tokens:
            self.of_tokens |= made
        else:  # Such a product builds a weight, from its factors, say, and serves every token.
            self.of_tokens -= made
            self.shared_work.update(dict.fromkeys(inputs, flops))
            flops = 0
        self.work.update(dict.fromkeys(inputs, flops))
        return result

    def unused(self, matrix: Tensor) -> float:
        """How many of its entries the average token leaves out, as it does other experts'."""
        if _storage(matrix) not in self.work:
            return matrix.numel()
        if not (work := self.work[_storage(matrix)]):  # It is used, but in no product with them.
            return 0
        work += self.shared_work[_storage(matrix)]  # such as a recurrence's, on its first state
        return max(0.0, matrix.numel() - work / (2 * self.length))


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def _forward_flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """torch's own formulas, and those that it lacks."""
    name = func.__name__.partition(".")[0]
    if name == "_scaled_dot_product_flash_attention_for_cpu":
        q, k, v = args[:3]
        return int(2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1]))
    if name in ("_grouped_mm", "grouped_mm_fallback"):
        return int(2 * result.numel() * args[0].shape[-1])
    if name in ("mv", "dot", "addmv"):
        return int(2 * args[name == "addmv"].numel())
    if name == "bmm" and args[0].shape[-1] == 1:  # It sums over nothing, like RoPE's angles.
        return 0
    formula = flop_registry.get(getattr(func, "_overloadpacket", None))
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0
