"""Estimate a pass's time on an H100 from the kernels that it launches.

Every rate here is an assumption. The optimiser, communication and the host are left out.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from benchmarks.rehearsal.fake_gpu import tensors_in
from satlab.kernels.flex import TILE, block_mask
from satlab.model.context import make_context
from satlab.model.init import initialise
from satlab.model.kernels import Kernels, Visible
from satlab.model.mixers import MIXERS
from satlab.model.part import build
from satlab.spec.plan import RunPlan

PEAK = 989e12  # FLOP/s
PRODUCTS, CAUSAL_ATTENTION, MASKED_ATTENTION = 680e12, 400e12, 300e12
BANDWIDTH = 2.7e12  # bytes a second
LAUNCH_SECONDS = 3e-6
# fla's kernels are taken to move their operands this many times. Those of the delta rule also
# store each chunk's solved system and its writes, and read them again.
FLA_TRAFFIC = {"scan": 3, "delta_rule": 6}
ATTENTION_FLOPS = 14  # forward and backward, for each pair of tokens and unit of width


class Roofline:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def add(self, kind: str, seconds: float) -> None:
        self.seconds[kind] += seconds + LAUNCH_SECONDS

    def triton_kernel(self, name: str, moved: float) -> None:
        """FlexAttention's time depends on its mask's values, so `flex_seconds` supplies it."""
        if name.startswith("triton_tem"):
            self.add("attention", 0)
        else:
            self.add("elementwise", moved / BANDWIDTH)

    def operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name, outputs = str(op), tensors_in(result)
        if not outputs or op.is_view or "empty" in name or "_unsafe_view" in name:
            return
        moving = sum(tensor.nbytes for tensor in (*tensors_in(args), *outputs)) / BANDWIDTH
        if name.startswith("satlab.fla"):
            self.add("scan", moving * FLA_TRAFFIC[args[0]])
            return
        if "grouped_mm" in name:  # Each row meets one matrix, also for the matrices' gradient.
            flops = 2 * args[0].numel() * args[1].shape[-1]
            self.add("products", max(flops / PRODUCTS, moving))
            return
        if op.overloadpacket not in flop_registry:
            self.add("elementwise", moving)
            return
        options = {key: value for key, value in kwargs.items() if key != "out"}
        flops = flop_registry[op.overloadpacket](*args, **options, out_val=result)
        if "attention" not in name:
            self.add("products", max(flops / PRODUCTS, moving))
            return
        names = (argument.name for argument in op._schema.arguments)
        named = dict(zip(names, args, strict=False)) | kwargs
        is_causal = named.get("is_causal", False)
        self.add(
            "attention", flops / 2 / CAUSAL_ATTENTION if is_causal else flops / MASKED_ATTENTION
        )


@torch.no_grad()
def flex_seconds(plan: RunPlan, name: str) -> float:
    """For one layer and one sequence that is one document, from the tiles that its masks visit."""
    spec, length, flops = plan.model, plan.config.seq_len, []

    def count_tiles(q: Tensor, k: Tensor, v: Tensor, visible: Visible, _: float | None) -> Tensor:
        queries, keys = (z.shape[1] + -z.shape[1] % TILE for z in (q, k))
        mask: Any = block_mask(visible, 1, queries, keys, 1)
        tiles = int(mask.kv_num_blocks.sum() + mask.full_kv_num_blocks.sum())
        flops.append(ATTENTION_FLOPS * tiles * TILE**2 * q.shape[2] * q.shape[3])
        return torch.zeros_like(q)

    mixer = build(MIXERS, name, spec, 0, "mixer")
    initialise(mixer, 0)
    x = torch.zeros(1, length, spec.d_model)
    context = make_context(spec, x, 0, x[..., 0] if plan.config.mask_documents else None)
    mixer(x, context._replace(kernels=Kernels(attention=count_tiles)), None, None)
    return sum(flops) / MASKED_ATTENTION
