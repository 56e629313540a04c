"""Estimate how long a run will keep its devices busy."""

from pathlib import Path
from typing import NamedTuple

from satlab.errors import SatlabError
from satlab.runs.folder import RECORD_FILE, RunFolder
from satlab.spec.plan import RunPlan

H100_FLOPS, ASSUMED_MFU = 989e12, 0.4


class Pace(NamedTuple):
    device: str
    tokens_per_device_second: float
    is_measured: bool

    def hours(self, tokens: int) -> float:
        return tokens / self.tokens_per_device_second / 3600


def assumed_pace(plan: RunPlan) -> Pace:
    return Pace("H100", ASSUMED_MFU * H100_FLOPS / plan.counts.flops_per_token_causal, False)


def measured_pace(study: Path, arm_hash: str) -> Pace | None:
    """The pace of the arm's median finished run, with its compiling, validation and saving."""
    paces = []
    for record_file in study.glob(f"[!.]*-{arm_hash}/{RECORD_FILE}"):
        folder = RunFolder(record_file.parent)
        try:
            record, logged = folder.read_record(), folder.metrics.read(most=2)
        except SatlabError:
            continue  # `satlab status` reports a damaged run
        # After a move, the record does not say on which hardware the last step ran.
        if record.status != "finished" or record.resumed_on or not logged:
            continue
        if speed := logged[-1].get("end_to_end_tokens_per_second"):
            machine = record.hardware
            paces.append(Pace(machine["name"], speed / machine["devices"] / machine["nodes"], True))
    return sorted(paces)[len(paces) // 2] if paces else None


def explain(pace: Pace) -> str:
    if pace.is_measured:
        return "at the end-to-end speed of the arms' finished runs in this study"
    return (
        f"assuming {ASSUMED_MFU:.0%} of its {H100_FLOPS / 1e12:.0f} TFLOP/s in bf16, end to end. "
        "This is not measured, and models below 130M parameters take much longer"
    )
