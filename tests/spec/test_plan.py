import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from satlab.spec.model import ModelSpec
from satlab.spec.yaml_files import dump_config, load_config
from tests.helpers import ARCHS, SHAPE, VARIANTS, plan_of


def hash_of(*overrides):
    return plan_of(*overrides).arm_hash("data")


@pytest.mark.parametrize(
    "override",
    [
        "arm=x study=y runs_dir=z cache_dir=w seed=5 fresh=true",
        "batch.micro=2 trainer.compile=true",
        "logger=none log_every=7 val_every=3 checkpoint.every_steps=2",
        "match=flops match.tolerance=0.5",
        "budget.steps=512",
        "z_loss=0 mask_documents=false",
        "arch.gate.activation=tanh",
        "arch=satformer arch.values=none",
    ],
)
def test_what_does_not_define_the_experiment_leaves_the_hash(override):
    assert hash_of(override) == hash_of()


def test_what_defines_the_experiment_changes_the_hash():
    changes = [
        "seq_len=64", "batch.tokens=4096", "mask_documents=true", "z_loss=1e-4", "budget.steps=9",
        "trainer.precision=32-true", "optim=muon", "optim.lr=0.1", "optim.clip=null",
        "schedule=wsd", "schedule.warmup=0.5", "size.kv_heads=2", "arch.init_std=0.01",
    ]  # fmt: skip
    hashes = [hash_of(), plan_of().arm_hash("other data"), *map(hash_of, changes)]
    hashes += [hash_of(*SHAPE, variant) for variant in VARIANTS]
    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize(
    ("budget", "steps"),
    [
        ("budget.steps=7", 7),
        ("budget.tokens=1e4", 4),
        (f"budget.flops={7_471_104 * 2048 * 3.5}", 3),
    ],
)
def test_a_budget_becomes_whole_steps_within_it(budget, steps):
    assert plan_of(budget).steps == steps


def test_arch_changes_only_the_model_and_size_no_recipe():
    configs = [plan_of(f"arch={arch}").config.model_dump(exclude={"arch"}) for arch in ARCHS]
    assert all(config == configs[0] for config in configs)
    recipe = {"optim": {"name", "betas", "weight_decay", "clip"}, "schedule": True, "z_loss": True}
    sizes = [
        plan_of(f"size={size}").config.model_dump(include=recipe)
        for size in ("tiny", "24m", "1.3b")
    ]
    assert all(config == sizes[0] for config in sizes)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_stored_spec_reads_back(variant):
    spec = plan_of(*SHAPE, variant).model
    assert ModelSpec.from_dict(spec.to_dict()) == spec


@given(st.text("\\${}a1e.'\"é: ", min_size=1) | st.sampled_from(["1e3", "null", "no", "${seed}"]))
def test_text_survives_a_stored_config(text):
    stored = dump_config({"arm": text})
    assert load_config(stored.encode()) == {"arm": text}
    assert OmegaConf.create(stored).arm == text
