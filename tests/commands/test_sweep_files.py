"""A sweep file means what was typed, and no file or command line can hang satlab."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from satlab.errors import SatlabError
from satlab.sweep.file import read_sweep
from tests.helpers import jobs_of, plan_of

ODD_NAMES = [
    "64",
    "1.1",
    "1.10",
    "010",
    "8",
    "on",
    "true",
    "no",
    "1e3",
    "1_0",
    "1:30",
    "2020-01-01",
]
ALIASES = "a: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))


@settings(max_examples=40)
@given(st.lists(st.sampled_from(ODD_NAMES), min_size=1, max_size=5))
def test_every_arm_keeps_its_name_or_the_twin_is_refused(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("sweep") / "s.yaml"
    arms = "".join(f"  {name}: []\n" for name in names)
    path.write_text(f"arms:\n{arms}baseline: {names[0]}\nclaims:\n  {names[-1]}: 1.10\n")
    if len(set(names)) < len(names):
        with pytest.raises(SatlabError, match="duplicate key"):
            read_sweep(path)
    else:
        sweep = read_sweep(path)
        assert (list(sweep.arms), sweep.baseline) == (names, names[0])
        assert sweep.claims == {names[-1]: "1.10"}


PIECES = ["arms:", "grid:", " a:", "\n", "  ", "[", "]", "{", "}", ",", "&x ", "*x", "<<: ", "- "]
PIECES += ["? ", "!!int ", "!!set ", "~", "=", "seed", "1", "'", "\0", "---\n", "${", "\ufeff"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_text_is_a_sweep_or_gets_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text("arms: {a: []}\n" + "".join(pieces))
    try:
        assert read_sweep(path).arms == {"a": []}
    except SatlabError as error:
        assert str(path) in str(error)


def test_a_grid_sweeps_over_text_and_keeps_yamls_switches(satlab):
    Path("s.yaml").write_text(
        "common: [data=files]\narms: {a: []}\n"
        "grid: {data.path: [1.10, 'b,c.txt'], mask_documents: [on, off], optim.lr: [1e-3]}\n"
    )
    configs = [job.plan.config for job in jobs_of("sweep=s.yaml").jobs]
    assert [(Path(config.data.path).name, config.mask_documents) for config in configs] == [
        (name, masks) for name in ("1.10", "b,c.txt") for masks in (True, False)
    ]
    assert configs[0].label == "a,data.path=1.10,mask_documents=true"
    Path("s.yaml").write_text("arms: {a: []}\ngrid: {seed: [010]}")
    with pytest.raises(SatlabError, match="seed=010 is not valid"):
        jobs_of("sweep=s.yaml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ALIASES, "over 100,000 values"),
        ("arms: " + "[" * 5000, "more than 32 levels"),
        ("arms: {a: [!!int '']}", "not valid YAML"),
        ("arms: {a: []}\ngrid: {seed: [!!binary aGk=]}", "has the tag binary"),
        ("arms: &a {a: *a}", "names no value"),
        ("arms: {a: ['seed=range(200)', 'z_loss=range(200)']}", "40,000 jobs"),
    ],
    ids=range(6),
)
def test_a_file_beyond_the_limits_is_refused(satlab, content, message):
    Path("s.yaml").write_text(content)
    assert message in satlab("describe", "sweep=s.yaml").err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("seed=range(0,1000000000000)", "limit of 10,000 jobs"),
        ("seed=shuffle(range(0,1000000000000))", "limit of 10,000 jobs"),
        ("seed=range(0,5,0)", "cannot read"),
        ("seed=range(200) z_loss=range(200)", "40,000 jobs"),
        ("arch.mixers=" + "[" * 3000, "more than 32 levels"),
        *(
            (f"{key}=1e18", "less than or equal to")
            for key in (
                "size.heads", "size.layers", "size.d_model", "seq_len", "batch.tokens",
                "match.pin.layers", "arch.moe.experts", "trainer.devices", "tokenizer.vocab_size",
            )
        ),
    ],
    ids=lambda text: text[:30],
)  # fmt: skip
def test_a_command_beyond_the_limits_is_refused(satlab, keys, message):
    assert message in satlab("describe", "-m", *keys.split()).err


def test_a_key_may_follow_the_seed():
    jobs = jobs_of("arch=latin arch.placement=shuffled arch.placement_seed=${seed} seed=0,1,2")
    assert [job.plan.config.arch.placement_seed for job in jobs.jobs] == [0, 1, 2]


def test_a_default_batch_gives_way_to_the_context():
    assert plan_of("seq_len=1536").config.batch.tokens == 1536
    large = plan_of("size=130m").config.batch.tokens
    sequences = plan_of("size=130m seq_len=1536").config.batch_sequences
    assert (sequences % 8, abs(sequences - large / 1536) <= 4) == (0, True)
    with pytest.raises(SatlabError, match="not divisible"):
        plan_of("seq_len=1536 batch.tokens=2048")


def test_damage_in_a_runs_files_is_named(satlab, train):
    folder = train()
    metrics, record = folder / "metrics.jsonl", folder / "run.json"
    sound = metrics.read_text()
    for damaged in ('"train_lo5s": ', '"train_loss": "high", "other": '):
        metrics.write_text(sound.replace('"train_loss": ', damaged, 1))
        assert "Line 1 of" in satlab("compare").err
    metrics.write_text(sound)
    fields = json.loads(record.read_text())
    for depth in (200, 100_000):
        record.write_text(json.dumps(fields)[:-1] + f', "more": {"[" * depth}{"]" * depth}}}')
        assert "more than 32 levels" in satlab("eval", f"run={folder}").err
