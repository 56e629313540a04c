"""Warn, once for each layer, when its gates die or saturate."""

from satlab.evaluation.gates.statistics import ailing_layers
from satlab.log import log
from satlab.runs.metrics import Record

# Early on, a layer's gates often shut for some steps and then open again.
PATIENCE_STEPS = 100


class GateWatch:
    def __init__(self, steps: int, warmup_steps: int) -> None:
        self._patience = min(PATIENCE_STEPS, steps // 2)
        self._warmup_steps = warmup_steps  # during which retrofitted gates are still shut
        self._since: dict[int, int] = {}
        self._reported: set[int] = set()

    def check(self, record: Record) -> None:
        step: int = record["step"]
        if step <= self._warmup_steps or not any(key.startswith("gates/") for key in record):
            return
        states = ailing_layers(record)
        self._since = {layer: self._since.get(layer, step) for layer in states}
        lasting = {layer for layer, since in self._since.items() if step - since >= self._patience}
        if new := sorted(lasting - self._reported):
            self._reported |= lasting
            listed = ", ".join(f"{states[layer]} in layer {layer}" for layer in new)
            log.warning(
                f"Warning: at step {step}, most gates are {listed}. Such gates no longer depend "
                "on the token. A lower optim.lr or another arch.gate.activation may help.",
            )
