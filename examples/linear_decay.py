"""A schedule: a linear warm-up, and then a straight line down to zero."""


def linear_decay(step: int, steps: int, warmup: float) -> float:
    """The share of optim.lr at `step`, which counts from 1 to `steps`."""
    rising = max(1, round(warmup * steps))
    if step <= rising:
        return step / rising
    return (steps - step + 1) / (steps - rising + 1)
