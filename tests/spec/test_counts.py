from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from satlab.model import Transformer
from satlab.model.loss import summed_loss
from satlab.spec.execution import planned_on_gpu
from satlab.spec.layout import choose_layout
from satlab.spec.memory import estimate_memory, fit_micro_batch
from tests.helpers import (
    ARCHS,
    CANON,
    LOOP,
    MIXERS,
    SHAPE,
    VARIANTS,
    plan_of,
    random_tokens,
    slow_but,
)

LADDER = {  # vanilla and SATFormer, from the shapes of arXiv 2605.03953
    "130m": (128_404_096, 128_496_256),
    "340m": (334_798_080, 335_076_608),
    "760m": (766_440_320, 767_103_872),
    "1.3b": (1_298_764_800, 1_300_272_128),
}
SAN_ARMS = {  # layers, parameters, non-embedding and FLOPs, from the shapes of arXiv 2607.18363
    "arch=san": (20, 24_130_580, 15_741_972, 396_361_728),
    "arch=san_ffn match=params": (4, 24_122_376, 15_733_768, 195_035_136),
    "arch=san_ffn match=flops match.causal_flops=false match.pin={layers:9,d_ff:2048}": (
        9,
        43_788_946,
        35_400_338,
        375_914_496,
    ),
    "arch=san_ffn match=depth": (20, 87_055_400, 78_666_792, 773_849_088),
}


def assert_built_model_agrees(plan):
    with torch.device("meta"):
        model = Transformer(plan.model)
        tokens = torch.zeros(1, plan.config.seq_len, dtype=torch.long)
    params = sum(parameter.numel() for parameter in model.parameters())
    assert params == plan.counts.params
    assert params - model.embedding.numel() == plan.counts.params_non_embedding
    with FlopCounterMode(display=False) as counter:
        model(tokens).sum().backward()
    assert counter.get_total_flops() == plan.counts.flops_per_token * plan.config.seq_len


@pytest.mark.parametrize("size", slow_but(["130m"], LADDER))
def test_the_satformer_ladder(size):
    for arch, params in zip(("vanilla", "satformer"), LADDER[size], strict=True):
        plan = plan_of(f"size={size}", f"arch={arch}")
        assert plan.counts.params == params
        if size == "130m":  # The others differ only in their numbers.
            assert_built_model_agrees(plan)


@pytest.mark.parametrize("arm", SAN_ARMS)
@pytest.mark.slow
def test_the_san_arms(arm):
    plan = plan_of("size=24m", arm)
    counts = plan.counts
    found = (
        len(plan.model.layers),
        counts.params,
        counts.params_non_embedding,
        counts.flops_per_token,
    )
    assert found == SAN_ARMS[arm]
    if arm in ("arch=san", "arch=san_ffn match=params"):  # The others only add layers.
        assert_built_model_agrees(plan)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_ablation_is_counted_exactly(variant):
    assert_built_model_agrees(plan_of(*SHAPE, variant))


def test_the_causal_count_halves_attention_alone():
    counts = plan_of("size=24m", "arch=san").counts
    assert counts.flops_per_token - counts.flops_per_token_causal == 20 * 6 * 8 * 64 * 2048


@pytest.mark.parametrize("arch", ARCHS)
def test_tiny_is_under_a_million_parameters(arch):
    assert plan_of(f"arch={arch}").counts.params_non_embedding < 1_000_000


@pytest.mark.parametrize(
    "arch",
    [
        *ARCHS,
        *(f"vanilla arch.mixers={mixer}" for mixer in MIXERS[1:]),
        *(
            f"vanilla {keys}"
            for keys in (
                LOOP,
                " ".join(CANON),
                "arch.ffn=gelu",
                "arch.ffn=relu2",
                "arch.norm_place=post",
                "arch.norm=layer",
            )
        ),
    ],
)
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.slow
def test_the_activation_estimate_is_near_what_autograd_keeps(arch, bf16):
    plan = plan_of(f"arch={arch}", "seq_len=512")
    model = Transformer(plan.model)

    def kept_bytes(sequences):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        tokens = random_tokens(sequences, 512)
        with (
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
            torch.autocast("cpu", torch.bfloat16, enabled=bf16),
        ):
            summed_loss(model.hidden_states(tokens), model.embedding, tokens)
        return sum(storage.nbytes() for storage in storages.values())

    measured = kept_bytes(2) - kept_bytes(1)
    assert estimate_memory(plan, bf16).per_sequence == pytest.approx(measured, rel=0.1)


def test_the_micro_batch_follows_the_path_that_will_run():
    plan = plan_of("size=1.3b")
    eager, compiled = (
        choose_layout(plan, True, 8, 1, 85e9, replace(planned_on_gpu(plan), compiled=compiled))
        for compiled in (False, True)
    )
    assert (eager.micro, compiled.micro) == (1, 2)
    alone = choose_layout(plan, True, 1, 1, 85e9, planned_on_gpu(plan))
    assert compiled.memory.total(2) - alone.memory.total(2) == 4 * plan.counts.params  # the buckets


def test_the_micro_batch_divides_the_batch_and_shrinks_to_fit():
    plan = plan_of("size=130m", "seq_len=1024", "batch.tokens=24576")
    memory = estimate_memory(plan, bf16=True)
    assert [fit_micro_batch(plan, memory, gb * 1e9) for gb in (80, 10, 1)] == [12, 4, 1]
