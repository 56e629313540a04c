"""satlab's quick ways to compose and plan, held to the slow ones."""

import random
import shutil

import hydra
import pytest
from omegaconf import OmegaConf

from satlab.config import hydra_configs
from satlab.config.compose import composer_for
from satlab.files import bundled
from tests.helpers import SHAPE, jobs_of, plan_of, slow_but

VALID = [
    "arch=latin", "size=130m", "optim=muon", "~logger", "+extras=first", "+extras@again=first",
    "hydra/launcher=parallel", "hydra.job.name=mine", "arch={norm:zero_centred}",
    "size={d_model:96}", "size.d_model=64", "++size.d_model=80", "seed=3", "++seed=4",
    "optim.lr=1e-3", "study='007'", "arm=null", "batch={micro:2}", "+batch={more:1}",
    "+batch.micro=4", "+new=1", "++new.inner=[1,{a:b}]", "+arch.plugins.a.b=[1,2]",
    "facts.frequencies=[2,8]", "facts.frequencies.0=9", "z_loss=${seed}", "seq_len=${nothing}",
    "size.d_ff=${.d_model}", "study=???", "~audit", "~log_every=1", "checkpoint=null",
]  # fmt: skip
FAULTY = [
    "arch=absent", "++arch=san", "+arch=san", "sed=1", "arch={absent:1}", "batch.tokens.inner=1",
    "+seed=1", "+seq_len=1", "~absent", "~arm", "~log_every=2", "seed@here=1", "seed=0,1",
    "seed=(", "facts.frequencies.9=1", "facts.frequencies.first=1", "facts.frequencies={a:1}",
    "absent/group=1",
]  # fmt: skip


def outcome(compose, *arguments):
    """The config as it is written, or else the kind of error and the cause that a user is told."""
    try:
        composed = compose(*arguments)
    except Exception as error:
        return type(error), str(error.__cause__ or error).splitlines()[0]
    return repr(OmegaConf.to_container(composed)), OmegaConf.is_struct(composed)


def assert_composes_as_hydra(folder, commands):
    (folder / "extras").mkdir()
    (folder / "extras/first.yaml").write_text("colour: ${seed}")
    with composer_for(None, folder) as composer:
        for lines in commands:
            expected = outcome(hydra.compose, "config", [*composer.hydra_overrides, *lines])
            assert outcome(composer.compose, lines) == expected, lines


@pytest.mark.parametrize("commands", slow_but([3], [3, 18]))
def test_overrides_together_mean_what_they_do_in_hydra(tmp_path, commands):
    generator = random.Random(commands)
    drawn = [
        generator.sample(VALID, 5) + generator.sample(FAULTY, number % 3 == 2)
        for number in range(commands)
    ]
    assert_composes_as_hydra(tmp_path, [generator.sample(lines, len(lines)) for lines in drawn])


@pytest.mark.slow
def test_each_override_alone_means_what_it_does_in_hydra(tmp_path):
    assert_composes_as_hydra(tmp_path, [[line] for line in (*VALID, *FAULTY)])


def test_the_next_command_sees_an_edit_to_a_bundled_config(tmp_path, monkeypatch):
    folder = shutil.copytree(bundled("conf"), tmp_path / "conf")
    monkeypatch.setattr(hydra_configs, "bundled", lambda _: folder)
    for seed in (1, 2):
        (folder / "config.yaml").write_text(f"seed: {seed}")
        with composer_for(None) as composer:
            assert composer.compose([]).seed == seed


@pytest.mark.parametrize("more", ["", "arch.placement_seed=${seed}"])
def test_a_job_in_a_sweep_has_the_plan_that_it_has_alone(more):
    jobs = jobs_of(*SHAPE, more, "optim.lr=1e-03,0.002", "seed=0,1").jobs
    alone = [
        plan_of(*SHAPE, more, f"optim.lr={rate}", f"seed={seed}")
        for seed in (0, 1)
        for rate in (0.001, 0.002)
    ]
    for job, plan in zip(jobs, alone, strict=True):
        assert job.with_config(arm=None).plan == plan
