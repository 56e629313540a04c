"""The check before a run, with sound kernels and with faults planted in them."""

import pytest
import torch

from satlab.checks.kernels import TOLERANCE, check_experts, check_kernel
from satlab.kernels import fla
from satlab.kernels.fla import fla_delta_rule, fla_scan
from satlab.kernels.flex import flex
from satlab.kernels.slots import GPU_KERNELS
from satlab.model.kernels import Kernels, KeyRange
from tests.helpers import (
    MIXERS,
    SHAPE,
    SMALL,
    assert_similar_run,
    plan_of,
    press_ctrl_c,
    record_of,
)
from tests.kernels.helpers import kernels_on_cpu

CPU = torch.device("cpu")
LATIN = ["arch=latin", "size.layers=4", "mask_documents=true", "audit=false"]
FAST = {"full": ["flex"], "sliding": ["flex"], "differential": ["flex"], "mamba2": ["fla"]}


def checked(mixer, kernels, precision="bf16-mixed", *overrides):
    shape = "size.d_model=64 size.heads=2 size.kv_heads=1 seq_len=160 batch.tokens=160"
    spec = plan_of(*SHAPE, shape, f"arch.mixers={mixer}", *overrides).model
    with kernels_on_cpu():
        return check_kernel(kernels, spec, mixer, 160, True, CPU, precision)


def shifted(older=0, newer=0):
    def kernel(q, k, v, visible, scale):
        ranges = tuple(
            KeyRange(keys.oldest - older, keys.newest + newer) for keys in visible.ranges
        )
        return flex(q, k, v, visible._replace(ranges=ranges), scale)

    return Kernels(attention=kernel)


def without_gradient(tensor):
    return tensor.detach() + 0 * tensor


def delta_rule_with(**changes):
    """A kernel that changes some of its arguments first."""

    def kernel(*arguments):
        named = zip(("q", "k", "v", "log_decay", "beta", "begins"), arguments, strict=True)
        return fla_delta_rule(*(changes.get(name, lambda z: z)(z) for name, z in named))

    return "gated_delta", Kernels(delta_rule=kernel)


def without_correction(q, k, v, log_decay, beta, begins):
    """It writes each value whole, as the scan does."""
    operands = (q, k, beta[..., None] * v, log_decay)
    return fla_scan(*(z.unflatten(2, (k.shape[2], -1)) for z in operands), begins).flatten(2, 3)


def failing(*_):
    raise RuntimeError("ptxas fatal: out of registers")


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_sound_kernel_passes_with_room_to_spare(mixer, precision):
    result = checked(mixer, GPU_KERNELS, precision)
    assert result.used == ("fla" if mixer in ("mamba2", "linear", "gated_delta") else "flex")
    assert result.error < TOLERANCE[precision] / 2


PLANTED = {
    "sees the next token": ("full", shifted(newer=1)),
    "sees the last token of the document before": ("full", shifted(older=1)),
    "a window one too wide": ("sliding", shifted(older=1)),
    "ignores the selection": (
        "nsa",
        Kernels(attention=lambda q, k, v, seen, s: flex(q, k, v, seen._replace(selection=None), s)),
    ),
    "no gradient for the keys": (
        "compress",
        Kernels(attention=lambda q, k, *rest: flex(q, without_gradient(k), *rest)),
    ),
    "NaN": ("full", Kernels(attention=lambda *arguments: flex(*arguments) * torch.nan)),
    "a state that crosses documents": (
        "mamba2",
        Kernels(scan=lambda q, k, v, decay, _: fla_scan(q, k, v, decay, None)),
    ),
    "a state that is lost between chunks": (
        "linear",
        Kernels(scan=lambda *given: fla_scan(*given[:4], given[4] | (torch.arange(160) % 64 == 0))),
    ),
    "no gradient for the decay": (
        "mamba2",
        Kernels(scan=lambda q, k, v, g, begins: fla_scan(q, k, v, without_gradient(g), begins)),
    ),
    "a delta rule that corrects nothing": ("gated_delta", Kernels(delta_rule=without_correction)),
    "a delta rule that crosses documents": delta_rule_with(begins=lambda _: None),
    "a delta rule that forgets between chunks": delta_rule_with(
        begins=lambda begins: begins | (torch.arange(160) % 64 == 0)
    ),
    "a delta rule with no gradient for the decay": delta_rule_with(log_decay=without_gradient),
    "a delta rule with no gradient for beta": delta_rule_with(beta=without_gradient),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_wrong_kernel_is_caught_even_in_bf16(fault):
    result = checked(*PLANTED[fault])
    assert result.used == "torch"
    assert "is off by" in result.fault


def test_a_plug_in_that_calls_attend_is_checked_and_one_that_does_not_is_left_alone():
    def plugged(name, kernels):
        return checked("own", kernels, "32-true", f"+arch.plugins.own.target=tests.plugins:{name}")

    assert plugged("ShortAttention", GPU_KERNELS).used == "flex"
    assert plugged("ShortAttention", shifted(newer=1)).fault
    assert plugged("PlainAttention", shifted(newer=1)).fault is None


@pytest.mark.slow
def test_a_run_with_kernels_equals_one_without_and_records_them(satlab, train):
    plain = train(*LATIN, "study=plain")
    assert record_of(plain)["kernels"] == {mixer: ["torch"] for mixer in FAST}
    with kernels_on_cpu():
        fast = train(*LATIN)
        declined = train(*LATIN, "trainer.kernels=torch", "study=declined")
    assert record_of(fast)["kernels"] == FAST
    assert record_of(declined)["kernels"] == record_of(plain)["kernels"]
    assert fast.name == declined.name == plain.name
    assert_similar_run(fast, plain)


def test_training_uses_the_kernel_that_it_checked(train):
    calls = []

    def noting(q, *rest):
        calls.append(len(q))
        return flex(q, *rest)

    with kernels_on_cpu(Kernels(attention=noting)):
        train("mask_documents=true")
    assert calls == [2, *[8] * 3 * 6]  # the check's rows, then three layers in six steps


@pytest.mark.parametrize(
    ("kernel", "said"), [(shifted(newer=1).attention, "is off by"), (failing, "out of registers")]
)
def test_a_faulty_kernel_is_named_loudly_and_changes_no_loss(satlab, train, tmp_path, kernel, said):
    plain = train(*LATIN, "study=plain")
    with kernels_on_cpu(GPU_KERNELS._replace(attention=kernel)):
        out = satlab("train", *SMALL, *LATIN).out
    assert "WARNING: the flex kernel of sliding is NOT used" in out
    assert said in out
    folder = tmp_path / "runs/default" / plain.name
    assert record_of(folder)["kernels"] == record_of(plain)["kernels"] | {"mamba2": ["fla"]}
    assert_similar_run(folder, plain)


@pytest.mark.parametrize("mixer", ["mamba2", "gated_delta"])
def test_without_fla_the_extra_is_named(monkeypatch, mixer):
    def missing():
        raise ModuleNotFoundError("No module named 'fla'")

    monkeypatch.setattr(fla, "load_fla", missing)
    monkeypatch.setattr("satlab.checks.kernels.find_spec", lambda name: None)
    spec = plan_of(*SHAPE, f"arch.mixers={mixer}").model
    result = check_kernel.__wrapped__(GPU_KERNELS, spec, mixer, 16, False, CPU, "32-true")
    assert (result.used, "'.[cuda]'" in result.cure) == ("torch", True)


def test_a_run_that_changes_kernels_records_both(satlab, train, after_step):
    after_step(2, press_ctrl_c)
    with kernels_on_cpu():
        folder = train("mask_documents=true", code=130)
        assert satlab("train", f"run={folder}", "trainer.kernels=torch").code == 0
    assert record_of(folder)["kernels"] == {"full": ["flex", "torch"]}


@pytest.mark.slow
def test_the_grouped_product_is_checked_used_and_recorded(train, monkeypatch):
    calls, grouped_mm = [], torch.nn.functional.grouped_mm

    def kernels_of(product, *overrides):
        monkeypatch.setattr(torch.nn.functional, "grouped_mm", product)
        check_experts.cache_clear()
        with kernels_on_cpu():
            folder = train("arch=moe", "trainer.precision=bf16-mixed", "budget.steps=1", *overrides)
        return record_of(folder)["kernels"]["moe"]

    def sound(x, weights, offs):
        calls.append(len(offs))
        return grouped_mm(x, weights, offs=offs)

    assert kernels_of(sound) == ["grouped_mm"]
    assert calls.count(8) == 3 * 3
    assert kernels_of(lambda x, w, offs: grouped_mm(x, w.flip(0), offs=offs), "seed=1") == ["torch"]
    assert kernels_of(sound, "size.d_ff=44") == ["torch"]
    check_experts.cache_clear()
