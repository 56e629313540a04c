"""Screen a dozen ideas, and confirm the best one on fresh seeds and on a test split."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import satlab

IDEAS = {
    "canon": "arch=canon",
    "conv": "arch=conv match.vary=[ffn]",
    "shortcut": "arch=shortcut",
    "value_gates": "arch.values=selective",
    "relu2": "arch.ffn=relu2 match.vary=[ffn]",
    "sandwich": "arch.sandwich_norm=true",
    "no_qk_norm": "arch.qk_norm=false",
    "positions": "arch.positions=learned",
    "placebo1": "arch=placebo arch.plugins.placebo.draw=1",
    "placebo2": "arch=placebo arch.plugins.placebo.draw=2",
    "placebo3": "arch=placebo arch.plugins.placebo.draw=3",
    "placebo4": "arch=placebo arch.plugins.placebo.draw=4",
}
ARMS = {"vanilla": "arch=vanilla", **IDEAS}
COMMON = """size=mini size.layers=2 tokenizer.vocab_size=512 seq_len=32 batch.tokens=512
    optim=muon budget.steps=100 val_every=100 logger=none
    data.val_tokens=16384 data.test_path=runs/test-text"""
COLUMNS = ["arm", "difference", "low", "high", "verdict"]


def set_test_text_aside() -> None:
    """Copy every 40th module of the default corpus. satlab then keeps those out of training."""
    folder = Path("runs/test-text")
    folder.mkdir(parents=True, exist_ok=True)
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[20::40]:
        (folder / f"{module.stem}.txt").write_bytes(module.read_bytes())


def train(overrides: str) -> None:
    words = f"{COMMON} {overrides}".split()
    satlab.train(["-m", "--config-dir", str(Path(__file__).parent), *words])


def screen() -> str | None:
    """Returns the idea with the lowest loss, among those that are ahead of vanilla."""
    for arm, overrides in ARMS.items():
        train(f"{overrides} arm={arm} study=screen seed=range(5)")
    verdicts = satlab.compare("screen").verdicts.sort_values("difference")
    print(verdicts[COLUMNS].round(4).to_string(index=False))
    ahead = verdicts[verdicts.verdict.str.startswith("ahead")]
    return None if ahead.empty else ahead.arm.iloc[0]


def confirm(winner: str) -> None:
    """Both arms are in one sweep, so satlab can add trials where tuning blocks the verdict."""
    arms = {arm: ARMS[arm].split() for arm in ("vanilla", winner)}
    Path("runs/confirm.yaml").write_text(json.dumps({"arms": arms}))
    train("sweep=runs/confirm.yaml seed=range(20,26) tune=true")
    evaluate = [sys.executable, "-m", "satlab", "eval", "study=confirm", "measure=test"]
    subprocess.run(evaluate, check=True, stdout=subprocess.DEVNULL)
    verdicts = satlab.compare("confirm", metric=["val_loss", "test_loss"]).verdicts
    print(verdicts[["metric", *COLUMNS]].round(4).to_string(index=False))


if __name__ == "__main__":
    set_test_text_aside()
    if winner := screen():
        print(f"\nConfirming {winner}.")
        confirm(winner)
    else:
        print("\nNo idea is ahead of vanilla.")
