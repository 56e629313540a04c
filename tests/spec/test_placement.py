import json
from itertools import cycle, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from satlab.errors import SatlabError
from satlab.spec.placement import mean_depths, place
from tests.helpers import MIXERS, plan_of

mixer_sets = st.lists(st.sampled_from(MIXERS), min_size=1, max_size=8, unique=True)


def stack_of(*overrides):
    return [layer.mixer for layer in plan_of(*overrides).model.layers]


@pytest.mark.parametrize("n", range(1, 9))
@given(order=st.permutations(MIXERS))
def test_a_latin_schedule_is_a_latin_square(n, order):
    mixers = order[:n]
    stack = place(mixers, "latin", n * n)
    for line in range(n):
        assert sorted(stack[line * n : (line + 1) * n]) == sorted(stack[line::n]) == sorted(mixers)
    assert set(mean_depths(stack).values()) == {(n * n - 1) / 2}


@given(mixer_sets, st.integers(1, 70), st.integers(0, 2**32))
def test_every_schedule_keeps_the_depth_and_shuffling_keeps_the_layers(mixers, layers, seed):
    for placement in ("latin", "periodic", "blocks"):
        stack = place(mixers, placement, layers)
        assert len(stack) == layers
        assert {stack.count(m) for m in mixers} <= {
            layers // len(mixers),
            layers // len(mixers) + 1,
        }
    assert sorted(place(mixers, "shuffled", layers, seed)) == sorted(place(mixers, "latin", layers))


@pytest.mark.parametrize(
    ("overrides", "initials"),
    [
        ("", "FSDM SDMF DMFS MFSD"),
        ("arch.placement=periodic", "FSDM FSDM FSDM FSDM"),
        ("arch.placement=blocks", "FFFF SSSS DDDD MMMM"),
        ("arch.without=mamba2", "FSD SDF DFS FSD SDF D"),
        ("arch.mixers=mamba2", "M" * 16),
        (f"arch.placement=explicit arch.mixers=[{'linear,' * 15}full]", "L" * 15 + "F"),
    ],
)
def test_the_schedules_of_the_paper(overrides, initials):
    stack = stack_of("arch=latin size.layers=16", overrides)
    assert "".join(mixer[0].upper() for mixer in stack) == initials.replace(" ", "")


def test_aether_has_nsa_where_its_model_card_does():
    stack = stack_of("arch=aether size.layers=49")
    assert [at for at, mixer in enumerate(stack) if mixer == "nsa"] == [0, 13, 19, 25, 31, 37, 43]


def test_a_shuffle_follows_its_own_seed_alone():
    shuffled = "arch=latin size.layers=16 arch.placement=shuffled"
    assert stack_of(shuffled) == stack_of(shuffled, "seed=5")
    assert stack_of(shuffled) != stack_of(shuffled, "arch.placement_seed=1")


STACKS = ["arch=latin", "arch=aether", *(f"arch.mixers={mixer}" for mixer in MIXERS)]


# The sizes take turns, so each stack meets two of them, and each size both measures.
@pytest.mark.parametrize(
    ("arch", "match", "size"),
    [
        (*case, size)
        for case, size in zip(product(STACKS, ["params", "flops"]), cycle(["tiny", "130m", "1.3b"]))
    ],
)
@pytest.mark.slow
def test_a_stack_is_matched_at_the_sizes_depth(size, match, arch):
    plan, vanilla = (plan_of(f"size={size} match={match}", override) for override in (arch, ""))
    measure = "params_non_embedding" if match == "params" else "flops_per_token_causal"
    assert getattr(plan.counts, measure) == pytest.approx(
        getattr(vanilla.counts, measure), rel=0.01
    )
    assert len(plan.model.layers) == len(vanilla.model.layers)


def test_an_idle_option_changes_no_arm_and_a_used_one_does():
    plain, idle, used = (
        plan_of("arch=latin", override) for override in ("", "arch.block=4", "arch.window=4")
    )
    assert plain.arm_hash("data") == idle.arm_hash("data") != used.arm_hash("data")
    assert "arch.block has no effect" in idle.notes()[-1]


def test_describe_draws_the_grid_and_says_when_the_square_is_incomplete(satlab):
    whole = " ".join(satlab("describe", "arch=latin", "size.layers=16").out.split())
    assert "4: sliding differential mamba2 full 8: differential" in whole
    assert "mamba2 4 7.50" in whole
    assert "incomplete" not in whole
    short = satlab("describe", "arch=aether").out
    assert "no layer has sliding, compress, hybrid. size.layers=49 completes it" in short
    facts = json.loads(satlab("describe", "arch=latin", "size.layers=5", "format=json").out)
    assert facts["mean_depth"] == {"full": 0, "sliding": 2.5, "differential": 2, "mamba2": 3}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("arch.mixers=[full,mamba]", f"no mixer called mamba. Known: {', '.join(MIXERS)}"),
        ("arch.mixers=[]", "arch.mixers is empty"),
        ("arch.without=full", "arch.without leaves none"),
        ("arch=latin arch.without=nsa", "arch.without=nsa is not among"),
        ("arch=latin arch.mixers=[full,full]", "repeats a mixer"),
        ("arch.placement=explicit arch.mixers=[full,nsa]", "lists 2 and size.layers=4"),
        ("arch=latin arch.window=128", "arch.window=128 makes sliding equal to full"),
        ("arch.mixers=compress arch.block=128", "arch.block=128 makes compress equal to full"),
        ("arch.mixers=compress arch.block=1", "arch.block=1 makes compress equal to full"),
        ("arch.mixers=nsa arch.top_blocks=15", "selects every finished block"),
        ("arch=latin size.d_model=24", "head size must be a multiple of 4"),
        ("arch=latin arch.ffn=none", "keeps its depth"),
        ("match.reference=latin size.d_model=24", "In the reference arch latin"),
    ],
)
def test_bad_input_is_reported_by_name(overrides, message):
    with pytest.raises(SatlabError, match=message):
        plan_of(overrides)
