"""Follow each tutorial in an empty folder, with a shell, as its reader would."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.launch.slurm_cluster import local_cluster, needs_slurm
from tests.training.wandb_server import WandbServer

pytestmark = pytest.mark.slow

# A file to save, or commands with the output that the page shows for them.
STEP = re.compile(
    r"as `(?P<path>[^`\s]+)`:\n\n```\w+\n(?P<content>.*?)^```"
    r"|^```sh\n(?P<commands>.*?)^```\n(?:\n```text\n(?P<shown>.*?)^```)?",
    re.DOTALL | re.MULTILINE,
)


@pytest.fixture(params=["shrunk", pytest.param("as written", marks=pytest.mark.nightly)])
def read(request):
    """Returns a tutorial's text. Shrunk, its runs are shorter and validate on less."""

    def call(name):
        text = (ROOT / "docs/tutorials" / name).read_text(encoding="utf-8")
        if request.param == "shrunk":
            text = re.sub(r"(?<=budget\.steps=)\d+", lambda steps: str(int(steps[0]) // 5), text)
            text = re.sub(r"(?<=data\.val_tokens=)\d+", "2048", text)
        return text

    return call


def columns_in(output):
    headers = re.findall(r"^(.+)\n-+  ", output, re.MULTILINE)
    return {name for header in headers for name in re.split(r"  +", header.strip())}


def follow(page, folder):
    """Figures differ between machines, and a table splits where they are wide. So only the
    names of each table's columns are compared."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for step in STEP.finditer(page):
        if step["path"]:
            (folder / step["path"]).parent.mkdir(parents=True, exist_ok=True)
            (folder / step["path"]).write_text(step["content"], encoding="utf-8")
            continue
        result = subprocess.run(
            ["bash", "-ec", step["commands"]],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"$ {step['commands']}{result.stdout}", flush=True)
        assert result.returncode == 0
        assert columns_in(step["shown"] or "") <= columns_in(result.stdout)


def report_of(folder, study):
    return json.loads((folder / "runs" / study / "report.json").read_text())


def test_a_first_comparison(tmp_path, read):
    follow(read("first-comparison.md"), tmp_path)
    verdicts = report_of(tmp_path, "first")["tables"]["verdicts"]
    assert sorted(row["arm"] for row in verdicts) == ["san", "satformer"]


def test_an_own_architecture(tmp_path, read):
    follow(read("own-architecture.md"), tmp_path)
    assert report_of(tmp_path, "verdict")["verdicts"]
    assert report_of(tmp_path, "my_ladder")["held_out_error"] > 0


@pytest.mark.nightly
def test_no_placebo_wins_a_screen(tmp_path):
    page = (ROOT / "docs/tutorials/screening.md").read_text(encoding="utf-8")
    follow(page.replace("python examples/", f"python {ROOT}/examples/"), tmp_path)
    rows = report_of(tmp_path, "screen")["tables"]["verdicts"]
    verdicts = {row["arm"]: row["verdict"] for row in rows}
    assert len(verdicts) == 12
    assert not any(verdicts[f"placebo{draw}"].startswith("ahead") for draw in range(1, 5))


@needs_slurm
def test_a_study_on_a_cluster(tmp_path, monkeypatch, read):
    with local_cluster(), WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("no_proxy", "*")
        follow(read("cluster.md"), tmp_path)
        server.shutdown()
    steps = int(re.search(r"budget\.steps=(\d+)", read("cluster.md"))[1])
    assert [len(run["history"]) for run in server.runs.values()] == [steps] * 6
    assert len(server.views) == 1


def test_the_notebook(tmp_path, monkeypatch, read):
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in json.loads(read("notebook.ipynb"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert list(names["report"].verdicts["arm"]) == ["satformer"]
