from pathlib import Path

import pytest

from tests.helpers import SMALL, record_of

FAULTS = {
    "train sed=1": "Unknown key sed. Did you mean seed?",
    "train lr=1": "Did you mean optim.lr?",
    "train +extra=1": "Unknown key extra",
    "train match.pin={depth:3}": "Unknown key match.pin.depth",
    "train arch=satformr": "Did you mean satformer?",
    "train size=7b": "The choices are 1.3b, 12m, 130m",
    "train hydra/launcher=nope": "hydra/launcher=nope is not available",
    "train match.reference=gpt": "match.reference=gpt is not an arch",
    "train size.d_model=100 size.heads=12": "Nearest valid widths: 96, 120.",
    "train size.d_model=36": "odd size 9",
    "train size.kv_heads=3": "size.kv_heads: 1, 2, 4",
    "train size.layers=1 arch=satformer": "no later layer",
    "train size.layers=2.5": "size.layers=2.5 is not valid",
    "train size.layers=true": "size.layers=True is not valid",
    "train match.pin.d_model=100": "96, 128",
    "train arch.residual=skip": "Known: plain, gated, rezero, none",
    "train arch.gate.shared=true arch.gate.hidden=4": "one number per head",
    "train budget.steps=0": "budget.steps=0 is not valid",
    "train budget.tokens=0": "budget.tokens=0 is not valid",
    "train budget.flops=0": "budget.flops=0 is not valid",
    "train budget.tokens=5": "less than one step",
    "train budget.flops=1e6": "FLOPs of one step",
    "train budget.steps=5 budget.tokens=1e6": "Give only one",
    "train batch.tokens=1000": "896, 1024",
    "train batch.micro=5": "1, 2, 4, 8, 16",
    "train data.max_tokens=100": "too little data",
    "train batch.tokens=1048576": "Too little data",
    "train optim.lr=nan": "optim.lr=nan is not valid",
    "train optim.lr=${nothing}": "optim.lr cannot be resolved",
    "train schedule=wsd schedule.decay=0.99": "more than 1",
    "train seed=0,1": "Add -m",
    "train seed": "key=value",
    "train seed=(": "cannot read seed=(",
    "train ~seed": "seed is missing",
    "train study=../up": "plain folder name",
    "train trainer.devices=32": "cannot share the 16 sequences",
    "train -m size.heads=4,3": "not divisible by size.heads=3",
    "train -m sweep=dmeo": "Did you mean demo?",
    "train --config nowhere.yaml": "nowhere.yaml",
    "describe format=xml": "text or json",
    "eval": "run=DIR or study=NAME",
    "eval run=nowhere": "no run folder nowhere",
    "eval rn=x": "Did you mean run?",
    "compare study=nothing": "no study nothing",
}


@pytest.mark.parametrize("command", FAULTS)
def test_a_fault_is_named_before_any_run_starts(satlab, command):
    result = satlab(*command.split())
    assert result.code == 2
    assert FAULTS[command] in result.err
    assert not Path("runs").exists()


def test_all_faults_are_listed_at_once(satlab):
    faults = "sed=1 optim=sgd size.layers=0 size.d_model=100 size.heads=12 budget.steps=0"
    result = satlab("train", *faults.split(), "batch.tokens=1000", "nonsense")
    assert "7 faults" in result.err
    for named in ("sed", "sgd", "layers=0", "d_model=100", "steps=0", "tokens=1000", "nonsense"):
        assert named in result.err


# Both ways read their text alike, so only one text takes both.
@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("${seed}", []),
        ("${seed}", ["-m"]),
        *(
            pytest.param(text, ["-m"], marks=pytest.mark.slow)
            for text in ("Hello, it's me!", "Año (1)", 'a"b\\', "1e3", "[x]=y")
        ),
    ],
)
def test_labels_and_paths_arrive_as_typed(satlab, text, flags):
    study = text.rstrip("\\")
    assert (
        satlab("train", *flags, *SMALL, f"arm={text}", f"runs_dir={text}", f"study={study}").code
        == 0
    )
    (folder,) = Path(text, study).glob("*-seed*")
    assert record_of(folder)["arm"] == text
    assert [path.name for path in Path().iterdir()] == [text]
    assert satlab("compare", f"runs_dir={text}", f"study={study}", f"baseline={text}").code == 0
