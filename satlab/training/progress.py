"""Progress: a bar on a terminal, plain lines anywhere else."""

import sys
import time

from tqdm import tqdm

from satlab.log import is_printing, log
from satlab.runs.metrics import Record

SECONDS_BETWEEN_LINES = 15
BAR = "{percentage:3.0f}% {bar} {n_fmt}/{total_fmt}{postfix}"


class Progress:
    def __init__(self, start: int, steps: int) -> None:
        self._start, self._steps = start, steps
        self._began = time.monotonic()
        self._last_line = -float("inf")
        self._bar = None
        if is_printing() and sys.stdout.isatty():
            self._bar = tqdm(
                initial=start, total=steps, bar_format=BAR, file=sys.stdout, dynamic_ncols=True
            )

    def update(self, record: Record) -> None:
        now, step = time.monotonic(), record["step"]
        left = (now - self._began) / (step - self._start) * (self._steps - step)
        state = (
            f"loss {record['train_loss']:.4f}, {record['tokens_per_second']:,.0f} tokens/s, "
            f"{tqdm.format_interval(left)} left"
        )
        line = f"step {step}/{self._steps}, {state}"
        if validated := "val_loss" in record:
            line += f", validation loss {record['val_loss']:.4f}"
        if self._bar is not None:
            self._bar.set_postfix_str(state, refresh=False)
            self._bar.update(step - self._bar.n)
            if validated:
                self._bar.write(line, file=sys.stdout)
        elif validated or now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info(line)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.leave = False
            self._bar.close()
