"""Opening someone's study runs none of the code that came with it."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from satlab.runs.trust import lies_in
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
    from satlab.spec.plugins import load_target

    load_target.cache_clear()
    for name in [name for name in sys.modules if name.startswith("satlab_plugin_")]:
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
        *([name, *stored] for name in ("describe", "prepare", "audit", "train")),
    ]


@pytest.fixture
def received(train):
    Path("own.py").write_text(PART)
    folder = train("arch.residual=own", "+arch.plugins.own.target=own.py:Plain", "audit=false")
    forget()
    return folder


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
    "hydra": {"hydra": {"callbacks": {"a": {"_target_": "os.system", "_args_": ["touch ran"]}}}},
    "defaults": {"defaults": [{"override hydra/launcher": "slurm"}]},
}


def test_every_kind_of_plug_in_has_the_same_rule(satlab, train, monkeypatch):
    folder = train()
    monkeypatch.syspath_prepend(Path.cwd())
    for name in ("code.py", "my-code.py"):
        (folder.parent / name).write_text(PART)
    sound = (folder / "config.yaml").read_text()
    for kind, change in CHANGES.items():
        (folder / "config.yaml").write_text(sound)
        edit(folder, lambda config, change=change: config.update(change))
        result = satlab("train", "-m", "--config", folder / "config.yaml", "seed=1,2")
        assert ("trust_plugins=true" in result.err, Path("ran").exists()) == (True, False), kind


def test_a_config_beside_the_users_own_plug_in_needs_no_trust(satlab):
    Path("own.py").write_text(PART)
    keys = [*SMALL, "schedule=custom", "schedule.target=own.py:flat"]
    Path("config.yaml").write_text(satlab("train", *keys, "--cfg", "job").out)
    assert satlab("describe", "--config", "config.yaml").code == 0


def test_a_link_in_the_study_counts_as_part_of_it(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "link").symlink_to(tmp_path)
    assert lies_in(f"{tmp_path}/study/link/own.py", [tmp_path / "study"])
    assert not lies_in(f"{tmp_path}/own.py", [tmp_path / "study"])
