"""Rehearse every architecture and mixer on a fake H100. docs/gpu-testing.md has each stage.

Nothing is computed on fake tensors, so every time that this prints is an estimate.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.rehearsal.guard import load_guard
from satlab.config.compose import composer_for
from satlab.data.parallel import usable_cores
from satlab.files import bundled
from satlab.spec.model import BUILT_IN
from satlab.sweep.jobs import plan_jobs

# Each stage's module and function. They load torch, which must come after the guard.
STAGES = {
    "passes": ("passes", "rehearse_passes"),
    "waits": ("waits", "rehearse_waits"),
    "collectives": ("collectives", "rehearse_collectives"),
    "scan-values": ("scan", "rehearse_scan_values"),
    "scan-binaries": ("scan", "rehearse_scan_binaries"),
    "compiled": ("compiled", "rehearse_compiled"),
}
QUICK = ("passes", "waits", "collectives")  # these need no Triton
FLA_MIXERS = ("mamba2", "linear", "gated_delta")
MASKS = ("mask_documents=false", "mask_documents=true")
SMALL = "size=130m size.layers=7 size.kv_heads=4 match=depth seq_len=256 optim=muon z_loss=1e-4"
TOY = "size.d_model=32 size.heads=2 size.kv_heads=1 match=depth seq_len=160 batch.tokens=160"
LOOP = (
    "size.layers=2 budget.steps=100 val_every=100 optim=muon mask_documents=true tokenizer=bytes "
    "data.val_tokens=1024 audit=false logger=none"
)
OTHER_PATHS = (
    "arch=latin trainer.activation_checkpointing=true",
    "arch.mixers=[full,sliding] trainer.kernels=torch",
    "size.d_model=1024 size.heads=8 size.kv_heads=2",  # heads of 128
)
COMPILED_BY_LAYER = ("arch=denseformer", "arch=muddformer")
MAX_WORKERS = 8


def every_architecture() -> list[str]:
    archs = sorted(path.stem for path in (bundled("conf") / "arch").glob("*.yaml"))
    return [arch for arch in archs if arch not in ("custom", "hf")]  # These name no model.


def every_model() -> list[str]:
    """A new architecture or mixer joins by itself."""
    archs = every_architecture()
    mixers = [mixer for mixer in BUILT_IN["mixer"] if mixer != "full"]
    return [*(f"arch={arch}" for arch in archs), *(f"arch.mixers={mixer}" for mixer in mixers)]


def cases(stage: str, models: list[str]) -> Iterator[tuple[str, str]]:
    """The overrides that all of a stage's cases share, and each case's own."""
    if stage == "collectives":
        for strategy in ("ddp", "fsdp"):
            for nodes in (1, 8):
                own = f"trainer={strategy} trainer.devices=8 trainer.num_nodes={nodes}"
                yield "size=1.3b optim=muon", own
    elif stage == "waits":
        yield from ((f"{TOY} {LOOP}", f"arch={arch}") for arch in ("satformer", "moe"))
    elif stage == "scan-values":
        for mixer in FLA_MIXERS:
            yield from ((TOY, f"arch.mixers={mixer} {masks}") for masks in MASKS)
    elif stage == "scan-binaries":
        yield from (("size=1.3b", f"arch.mixers={mixer}") for mixer in FLA_MIXERS)
    else:
        shared = SMALL if stage == "passes" else "size=1.3b"
        is_whole = models == every_model()
        for model in models:
            # Masks only add kernels, so one model is enough to compile without them.
            is_brief = stage == "compiled" and is_whole
            if not is_brief or model == "arch=vanilla":
                yield shared, f"{model} {MASKS[0]}"
            depth = " size.layers=6" if is_brief and model in COMPILED_BY_LAYER else ""
            yield shared, f"{model}{depth} {MASKS[1]}"
        if is_whole:
            yield from ((shared, f"{MASKS[1]} {own}") for own in OTHER_PATHS)


def start_worker(stage: str) -> None:
    warnings.simplefilter("ignore")
    os.environ["OMP_NUM_THREADS"] = "1"
    if stage == "scan-values":
        os.environ["TRITON_INTERPRET"] = "1"
    if stage in ("passes", "compiled"):
        load_guard()
        import_module("benchmarks.rehearsal.fake_gpu").pretend_h100()


def rehearse(stage: str, config_dir: Path | None, case: tuple[str, str]) -> tuple[bool, str]:
    module, function = STAGES[stage]
    try:
        with composer_for(None, config_dir) as composer:
            plan = plan_jobs(composer, " ".join(case).split(), False).jobs[0].plan
        return True, getattr(import_module(f"benchmarks.rehearsal.{module}"), function)(plan)
    except Exception:
        return False, traceback.format_exc()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="overrides for one model each, as 'arch=latin'")
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}")
    parser.add_argument("--stage", action="append", choices=STAGES)
    parser.add_argument("--config-dir", type=Path, help="a folder of your own architectures")
    arguments, failures, began = parser.parse_args(), 0, time.monotonic()
    for stage in arguments.stage or (QUICK if arguments.quick else STAGES):
        print(f"\n{stage}, from {time.monotonic() - began:.0f} s", flush=True)
        own = list(cases(stage, arguments.models or every_model()))
        workers, spawn = min(usable_cores(), MAX_WORKERS), multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, spawn, start_worker, (stage,)) as pool:
            results = pool.map(partial(rehearse, stage, arguments.config_dir), own)
            for (_, name), (passed, found) in zip(own, results, strict=True):
                print(f"  {'ok    ' if passed else 'FAILED'} {name}: {found}", flush=True)
                failures += not passed
    print(f"\n{failures} failed." if failures else "\nAll passed.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
