import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
import yaml

import satlab as package
from satlab import SatlabError
from tests.helpers import SMALL, crash, metrics_of, record_of
from tests.launch.helpers import OWN_DATA, write_text_file

QUICK = [*SMALL, "audit=false"]


@pytest.fixture
def printed_log():
    """A user's program has no printing handler."""


@pytest.mark.usefixtures("undrawn")
def test_a_study_from_python(satlab, capsys, caplog):
    with caplog.at_level(logging.INFO, "satlab"):
        runs = package.train(["-m", "arch=vanilla,satformer", "seed=0,1", *QUICK, "study=s"])
        report = package.compare("s", runs_dir=Path("runs"), margin=0.5)
    assert capsys.readouterr().out == ""
    assert "Finished with validation loss" in caplog.text
    assert list(zip(runs.arm, runs.seed, runs.status, strict=True)) == [
        (arm, seed, "finished") for arm in ("satformer", "vanilla") for seed in (0, 1)
    ]
    assert list(runs.val_loss) == [record_of(folder)["val_loss"] for folder in runs.folder]
    assert package.results("s").equals(runs)

    means = runs.groupby("arm").val_loss.mean()
    (verdict,) = report.verdicts.itertuples()
    assert verdict.difference == pytest.approx(means["satformer"] - means["vanilla"])
    assert (verdict.margin, report.path.is_file(), report.confounds.empty) == (0.5, True, True)
    assert str(report) in satlab("compare", "study=s", "margin=0.5").out

    curve = package.curves("s").query("arm == 'vanilla' and seed == 1")
    assert list(curve.train_loss) == [line["train_loss"] for line in metrics_of(runs.folder[3])]
    assert list(curve.val_loss.dropna())[-1] == runs.val_loss[3]


def test_arms_under_one_label_stay_apart_and_a_diverged_run_is_a_result(satlab):
    package.train(QUICK)
    (diverged,) = package.train(" ".join([*QUICK, "optim.lr=1e20"])).itertuples()
    assert diverged.status == "diverged"
    satlab("eval", "study=default", "measure=splits")
    runs = package.results()
    assert runs.arm.nunique() == 2
    assert list(runs.val_loss.isna()) == list(runs.status == "diverged")
    assert any(column.startswith("splits/") for column in runs)


def test_errors_are_exceptions(satlab, after_step, capsys):
    for call, message in [
        (lambda: package.train(["optim.lrr=1"]), "Did you mean optim.lr"),
        (lambda: package.train(["--nonsense"]), "unrecognized arguments"),
        (lambda: package.compare("absent"), "There is no study"),
        (lambda: package.compare(margin=-1), "margin=-1 is not valid"),
        (lambda: package.results("absent"), "There is no study"),
    ]:
        with pytest.raises(SatlabError, match=message):
            call()
    after_step(2, crash)
    with pytest.raises(SatlabError, match="injected fault") as caught:
        package.train(["-m", "seed=0,1", *QUICK])
    assert isinstance(caught.value.__cause__, RuntimeError)
    assert list(package.results().status) == ["failed", "finished"]
    assert capsys.readouterr().out == ""


def test_it_trains_on_a_thread_inside_a_program_that_uses_hydra(satlab):
    Path("conf").mkdir()
    Path("conf/own.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        with ThreadPoolExecutor() as pool:
            assert list(pool.submit(package.train, QUICK).result().status) == ["finished"]
        assert hydra.compose("own").answer == 42


@pytest.mark.slow
def test_workers_report_through_the_log(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.chdir(tmp_path)
    write_text_file()
    options = [*OWN_DATA, "trainer.devices=2", "audit=false"]
    with caplog.at_level(logging.INFO, "satlab"):
        assert list(package.train(options).status) == ["finished"]
    assert "DDP over 2 ranks" in caplog.text
    with pytest.raises(SatlabError, match="sharding would change"):
        custom = ["optim=custom", "optim.target=tests.training_plugins:LocalNorm"]
        package.train([*options, *custom, "trainer=fsdp"])
    assert capfd.readouterr().out == ""


@pytest.mark.slow
def test_importing_loads_no_torch():
    code = (
        "import sys, satlab; assert not {'torch', 'pandas', 'pydantic'} & set(sys.modules); "
        "satlab.results; assert not {'torch', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_cfg_prints_each_jobs_config_and_trains_nothing(satlab):
    result = satlab("train", "--cfg", "job", "-m", "arch=san", "seed=1,2", "optim.lr=1e-3")
    configs = list(yaml.safe_load_all(result.out))
    assert [
        (config["arch"]["name"], config["seed"], config["optim"]["lr"]) for config in configs
    ] == [
        ("san", 1, 1e-3),
        ("san", 2, 1e-3),
    ]
    assert not list(Path().iterdir())
    Path("job.yaml").write_text(satlab("train", "arch=san", "-c", "job", "--resolve").out)
    again = satlab("describe", "--config", "job.yaml", "format=json").out
    assert json.loads(again) == json.loads(satlab("describe", "arch=san", "format=json").out)
    assert "launcher" in yaml.safe_load(satlab("train", "--cfg", "hydra").out)["hydra"]
