"""Opening someone's study runs none of the code that came with it."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.helpers import SMALL

PART = """
from pathlib import Path
from satlab.model import Residual

Path("ran").touch()

class Plain(Residual):
    pass

def flat(step, steps):
    return 1.0
"""


def forget():
    """Each command starts afresh, as in a process of its own."""
    for name in [name for name in sys.modules if name.startswith(("satlab_plugin_", "installed"))]:
        del sys.modules[name]
    Path("ran").unlink(missing_ok=True)


def edit(folder, change):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    change(config)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def commands_on(folder):
    stored = ["--config", folder / "config.yaml"]
    return [
        *([name, f"run={folder}"] for name in ("eval", "generate", "audit", "train")),
        ["export", f"run={folder}", "out=out"],
        ["train", f"extend={folder}", "budget.steps=9"],
        *([name, *stored] for name in ("describe", "audit", "train")),
    ]


@pytest.fixture
def received(train):
    Path("own.py").write_text(PART)
    folder = train("arch.residual=own", "+arch.plugins.own.target=own.py:Plain", "audit=false")
    forget()
    return folder


@pytest.mark.usefixtures("undrawn")
def test_code_in_the_study_needs_trust_and_the_users_own_is_named(satlab, received):
    for command in (["eval", f"run={received}"], ["train", f"run={received}"]):
        result = satlab(*command)
        assert (result.code, f"own from {Path('own.py').absolute()}" in result.err) == (0, True)
    for place in (received.parent, received):
        copy = Path(shutil.copy("own.py", place)).absolute()
        edit(received, lambda c, at=copy: c["arch"]["plugins"]["own"].update(target=f"{at}:Plain"))
        forget()
        for command in commands_on(received):
            assert "add trust_plugins=true" in satlab(*command).err, command
        assert satlab("compare", "forecast.size=130m").code == 0
        assert satlab("prepare", "--config", received / "config.yaml").code == 0
        assert not Path("ran").exists()
    for command in (["eval", f"run={received}"], ["train", f"run={received}"]):
        assert satlab(*command, "trust_plugins=true").code == 0
    assert Path("ran").exists()


def test_a_run_whose_plug_in_is_gone_resumes_from_its_copy(satlab, received):
    Path("own.py").unlink()
    assert "trust_plugins=true" in satlab("train", f"run={received}").err
    assert "Skipping" in satlab("train", f"run={received}", "trust_plugins=true").out


CHANGES = {
    "schedule": {"schedule": {"name": "custom", "target": "runs/default/code.py:flat"}},
    "optimiser": {
        "optim": {"name": "custom", "lr": 1, "weight_decay": 0, "target": "runs/default/code.py:a"}
    },
    "objective": {"objective": {"name": "custom", "target": "runs/default/code.py:Plain"}},
    "callback": {"callbacks": {"a": {"target": "${arm}.py:Plain"}}, "arm": "runs/default/code"},
    "module": {"callbacks": {"a": {"target": "runs.default.code:Plain"}}},
    "odd module": {"callbacks": {"a": {"target": "runs.default.my-code:Plain"}}},
    "library's function": {"callbacks": {"a": {"target": "torch:save", "obj": 1, "f": "ran"}}},
    "python's own": {"callbacks": {"a": {"target": "os:system", "command": "touch ran"}}},
    "installed schedule": {"schedule": {"name": "custom", "target": "installed:flat"}},
    "installed optimiser": {
        "optim": {"name": "custom", "lr": 1, "weight_decay": 0, "target": "installed.inner:Plain"}
    },
    "installed class": {"callbacks": {"a": {"target": "installed:Plain"}}},
    "installed file": {"schedule": {"name": "custom", "target": "installed/inner.py:flat"}},
    "torch's function": {
        "optim": {"name": "custom", "lr": 1, "weight_decay": 0, "target": "torch.optim.sgd:sgd"}
    },
    "satlab's function": {"schedule": {"name": "custom", "target": "satlab.runs.queue:slurm"}},
    "hydra": {"hydra": {"callbacks": {"a": {"_target_": "os.system", "_args_": ["touch ran"]}}}},
    "defaults": {"defaults": [{"override hydra/launcher": "slurm"}]},
}


@pytest.mark.slow
def test_every_kind_of_plug_in_has_the_same_rule(satlab, train, monkeypatch):
    folder = train()
    monkeypatch.syspath_prepend(Path.cwd())
    for name in ("code.py", "my-code.py"):
        (folder.parent / name).write_text(PART)
    Path("installed").mkdir()
    for name in ("__init__.py", "inner.py"):
        Path("installed", name).write_text(PART)
    sound = (folder / "config.yaml").read_text()
    for kind, change in CHANGES.items():
        (folder / "config.yaml").write_text(sound)
        edit(folder, lambda config, change=change: config.update(change))
        for command in (["-m", "--config", folder / "config.yaml", "seed=1,2"], [f"run={folder}"]):
            result = satlab("train", *command)
            assert "trust_plugins=true" in result.err, kind
            assert not Path("ran").exists(), kind


def test_a_config_beside_the_users_own_plug_in_needs_no_trust(satlab):
    Path("own.py").write_text(PART)
    keys = [*SMALL, "schedule=custom", "schedule.target=own.py:flat"]
    Path("config.yaml").write_text(satlab("train", *keys, "--cfg", "job").out)
    assert satlab("describe", "--config", "config.yaml").code == 0


def test_on_another_machine_only_what_is_allowed_or_named_runs(satlab, train, monkeypatch):
    Path("own.py").write_text(PART)
    torchs = train("optim=custom", "optim.target=torch.optim:RAdam")
    own = train("schedule=custom", "schedule.target=own.py:flat")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("elsewhere").absolute()))
    forget()
    assert satlab("train", f"run={torchs}").code == 0
    assert "No command of yours has named" in satlab("train", f"run={own}").err
    stored = ["--config", own / "config.yaml"]
    needless = [["eval", f"run={own}"], ["describe", *stored], ["prepare", *stored]]
    for command in needless:
        assert satlab(*command).code == 0
    assert not Path("ran").exists()
    assert satlab("train", f"run={own}", "schedule.target=own.py:flat").code == 0
    assert satlab("train", f"run={own}").code == 0
