"""How two arms were run. That changes no loss beyond rounding, but it decides speed and memory."""

from collections import defaultdict
from collections.abc import Iterator

from satlab.study.arms import Arm
from satlab.study.differences import Setting

# These change a loss by rounding only, which a note is enough for.
ROUNDING_KEYS = ("device", "libraries.torch")
HARDWARE = {
    "name": "device",
    "devices": "trainer.devices",
    "nodes": "trainer.num_nodes",
    "strategy": "trainer.name",
}


def execution_differences(arm: Arm, baseline: Arm) -> Iterator[Setting]:
    ours, theirs = _ways(arm), _ways(baseline)
    for key in ours:
        if key in theirs and (ours[key] != theirs[key] or len(ours[key]) > 1):
            yield Setting(key, *(" and ".join(sorted(side[key])) for side in (ours, theirs)))


def _ways(arm: Arm) -> dict[str, set[str]]:
    """Every value that each setting has had, over the arm's runs and their resumptions."""
    ways: defaultdict[str, set[str]] = defaultdict(set)
    for run in (run for run in arm.runs if run.record.step):
        record, config = run.record, run.folder.read_config()
        found: list[tuple[str, object]] = [
            ("libraries.torch", record.libraries.get("torch")),
            ("trainer.kernels", config.trainer.kernels),
            ("callbacks", ", ".join(config.callbacks) or "none"),
            ("logger", config.logger.name),
            ("val_every", config.val_every or "auto"),
            *((f"kernels.{part}", name) for part, used in record.kernels.items() for name in used),
        ]
        for way in record.executions:
            found += way.items()
        for machine in (record.hardware, *record.resumed_on):
            found += [(key, machine[name]) for name, key in HARDWARE.items() if name in machine]
        for key, value in found:
            ways[key].add(str(value).lower() if isinstance(value, bool) else str(value))
    return dict(ways)
