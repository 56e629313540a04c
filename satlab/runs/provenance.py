"""Which code and libraries a run used."""

import ast
import platform
import shutil
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path

from satlab.files import PACKAGE, digest, file_sha256
from satlab.runs.record import Code
from satlab.spec.modules import library_version
from satlab.spec.plan import RunPlan
from satlab.spec.syntax import syntax_digest
from satlab.version import __version__

COMMIT_FILE = "satlab-commit.txt"  # beside a copy of the package that queued jobs run
LIBRARIES = (
    "torch",
    "lightning",
    "numpy",
    "tiktoken",
    "rustbpe",
    "tokenizers",
    "datasets",
    "hydra-core",
    "wandb",
)


# The code between a run's definition and its losses. What prepares the tokens or solves the model
# is not listed, since the definition holds what that comes to. It holds only the name of a built-in
# part, and `spec/built_in` says which class that is.
TRAINING_CODE = (
    "model", "kernels", "training", "data/batches", "data/corpus", "data/facts", "data/parallel",
    "data/shards", "data/shuffle", "data/task_rows", "data/tasks", "evaluation/loss",
    "evaluation/task_scores", "interop/weights", "launch/extension",
    "launch/language_model", "launch/run", "runtime/checkpoints", "runtime/hardware",
    "runtime/world", "spec/built_in", "spec/model", "spec/roles", "spec/schedules",
)  # fmt: skip
DISTILLING_CODE = ("distill/models", "distill/training", "distill/pairs/batches")
# These lie among it, and only check, count or report.
ONLY_WATCHING = (
    "model/census", "model/costing", "model/measuring", "training/active_run",
    "training/callbacks", "training/groups", "training/speed", "training/step_log",
    "training/wandb_log", "training/wandb_sync",
)  # fmt: skip


@cache
def current_code(command: str = "train") -> Code:
    """Its hash covers only what can change the result of that command's runs."""
    wanted = TRAINING_CODE if command == "train" else TRAINING_CODE + DISTILLING_CODE
    sources = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).with_suffix("").as_posix()
        if any(f"{name}/".startswith(f"{own}/") for own in wanted) and name not in ONLY_WATCHING:
            sources[name] = syntax_digest(path.read_text(encoding="utf-8"), _is_message)
    return Code(version=__version__, commit=_commit(PACKAGE.parent), source_sha256=digest(sources))


@cache
def package_digest() -> str:
    """A hash of all of satlab's code, for the results of its checks."""
    return digest(sorted(file_sha256(path) for path in PACKAGE.rglob("*.py")))


def _is_message(node: ast.AST) -> bool:
    is_logged = (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and (getattr(node.func.value, "id", None) == "log")
    )
    return is_logged or isinstance(node, ast.Raise)


def plugin_libraries(plan: RunPlan) -> dict[str, str]:
    """The version of each installed library that the arm's plug-ins import."""
    of_arm = (plugin for plugin in plan.all_plugins if not plugin.is_callback)
    names = {name for plugin in of_arm if plugin.code for name in plugin.code.libraries}
    return {name: library_version(name) for name in sorted(names)}


@cache
def library_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}


def _commit(checkout: Path) -> str | None:
    if (noted := checkout / COMMIT_FILE).is_file():
        return noted.read_text() or None
    # Without this check, an installed copy would report the commit of a project around its venv.
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    result = subprocess.run(
        ["git", "rev-parse", "--verify", "HEAD"], cwd=checkout, capture_output=True, text=True
    )
    return result.stdout.strip() or None
