import gc
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from satlab.commands.cli import main
from satlab.data.sources import stdlib
from satlab.log import to_terminal
from tests.helpers import SMALL, Result

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(20_000)  # At the default of 700, collecting takes 7% of the tests' time.


# A worker takes a whole file of slow tests, so both end together only if these start first.
LONGEST = [
    "launch/test_slurm.py", "test_tutorials.py", "launch/test_faults.py",
    "launch/test_strategies.py", "launch/test_launchers.py", "model/test_mixer_contract.py",
    "launch/test_workers.py", "commands/test_sweeps.py", "training/test_tuning.py",
    "evaluation/test_benchmarks.py", "launch/test_training_plugins.py",
    "launch/test_plugin_state.py", "launch/test_parts.py", "checks/test_doctor.py",
    "checks/test_coordinates.py", "distill/test_command.py", "test_examples.py",
    "test_whole_models.py", "launch/test_whole_strategies.py",
]  # fmt: skip


def pytest_collection_modifyitems(config, items):
    if config.getoption("markexpr").startswith(("slow", "nightly")):
        places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST)}
        items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_collection_finish():
    """The libraries' objects live to the end, and every full collection would visit them all."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the user's cache, W&B account or Slurm job."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as environment:
        for name in [
            name for name in os.environ if name.startswith(("WANDB_", "SLURM_", "SBATCH_"))
        ]:
            environment.delenv(name)
        environment.setenv("XDG_CACHE_HOME", str(home / "cache"))
        environment.setenv("XDG_STATE_HOME", str(home / "state"))
        environment.setenv("COLUMNS", "400")  # so that no line of a table is wrapped
        environment.setenv("NETRC", str(home / "netrc"))
        environment.setenv("WANDB_CONFIG_DIR", str(home / "wandb"))
        environment.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(autouse=True)
def printed_log():
    """Code that a test calls directly prints as it does under a command."""
    with to_terminal():
        yield


@pytest.fixture
def undrawn(monkeypatch):
    """A report's figures are built but not rendered, which would take seconds."""
    monkeypatch.setattr("satlab.study.report.figures.render", lambda _, form: form.encode())


@pytest.fixture
def private_modules(tmp_path_factory, monkeypatch):
    """Transformers copies an export's code here. A process can import from only one such folder."""
    folder = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))


@pytest.fixture(scope="session")
def small_library(tmp_path_factory):
    """The starts of a few real files, so that preparing and validating take no time."""
    root = tmp_path_factory.mktemp("library")
    for source in Path(json.__file__).parents[1].glob("email/**/*.py"):
        (root / f"{source.parent.name}_{source.name}").write_bytes(source.read_bytes()[:3500])
    return root


@pytest.fixture
def satlab(small_library, tmp_path, monkeypatch, capsys):
    """The command line, in this process, in an empty folder, on the small library."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stdlib, "library_root", lambda: small_library)

    def call(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return call


@pytest.fixture
def train(satlab):
    """Train a small model, and return the folder that this created."""

    def call(*overrides, code=0):
        before = set(Path().glob("runs/*/*-seed*"))
        result = satlab("train", *SMALL, *overrides)
        assert result.code == code, result
        (folder,) = set(Path().glob("runs/*/*-seed*")) - before
        return folder

    return call


@pytest.fixture
def after_step(monkeypatch):
    """Call a function once, when a step's optimiser update is done and not yet logged."""
    from satlab.training.figures import FigureReader

    actions, is_due = {}, FigureReader.is_due

    def ask_after_action(self, step):
        actions.pop(step, lambda: None)()
        return is_due(self, step)

    monkeypatch.setattr(FigureReader, "is_due", ask_after_action)
    return actions.__setitem__
