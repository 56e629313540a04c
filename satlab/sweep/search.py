"""Choose an arm's next trials, and then its values, from the trials that it has had.

A search starts with a trial at its start, and one on either side of that in each key. It moves
outward while the best value of a key may lie further out, and then adds the trials that tell most.
Nothing here depends on the launcher, or on the order in which runs end.
"""

from typing import TYPE_CHECKING

import numpy as np

from satlab.runs.tuning import Trial, Tuning, Values
from satlab.study.bowl import NEAR, Array, Bowl, bowl_of
from satlab.study.rate_grid import best_trial

if TYPE_CHECKING:  # SciPy takes a second to load.
    from satlab.study.statistics import Judgement

LONGEST_MOVE = 2  # steps beyond the furthest trial
OVERSHOOT = 0.6  # steps beyond the expected best value, so that one trial may bracket it
OFFSETS = (-2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2)  # of the candidates, from the best point
MOST_CANDIDATES = 2000
SPARE_TRIALS = 2
# Trials come before seeds once an allowance is this share of the seeds' half of the interval.
# Below that, the next seed narrows the interval by more.
WORTH_TRIALS = 0.6
MOST_MOVES = 1  # after which an arm trains its seeds again


def least_trials(keys: int, is_guided: bool) -> int:
    """The spare trials show the noise, unless a smaller size of the arm has done so."""
    return 2 * keys + 1 + (0 if is_guided else SPARE_TRIALS)


def most_first_trials(keys: int) -> int:
    """The most that are trained before the arm's first seeds."""
    return 7 * keys + 3


def most_trials(keys: int) -> int:
    return most_first_trials(keys) + 4 * keys + 2


def first_trials(tuning: Tuning, is_guided: bool = False, is_short: bool = False) -> list[Trial]:
    """Returns the trials that are needed next, or none if the values can be chosen."""
    keys = len(tuning.axes)
    done = [trial for trial in tuning.trials if trial.is_short == is_short]
    if bowl := bowl_of(tuning, is_short):
        # Trials on the way from a distant start say little of the bowl's floor.
        distant = (np.abs(bowl.points - bowl.best).max(1) > NEAR).sum()
        lacking = least_trials(keys, is_guided) - len(done) + distant
        # Once the best values are bracketed, the spare trials are certain and train side by side.
        count = min(keys if bowl.open_sides() else max(keys, SPARE_TRIALS), lacking)
        points = _next_points(tuning, done, bowl, count)
    elif done:  # All have diverged, as they do at rates that are too high.
        points = [np.min([tuning.point(trial.values) for trial in done], axis=0) - LONGEST_MOVE]
    else:
        scouted = bowl_of(tuning, is_short=True)
        centre = scouted.best if scouted else np.zeros(keys)
        points = [centre, *(centre + sign * unit for unit in np.eye(keys) for sign in (-1, 1))]
    return _untried(tuning, done, points, is_short)[: most_first_trials(keys) - len(done)]


def trials_to_repeat(tuning: Tuning, shorter: Tuning) -> list[Trial]:
    """Returns a shorter run's trials that lie nearest to the start, so that these can branch."""
    if shorter.axes.keys() != tuning.axes.keys():
        return []
    values = [trial.values for trial in shorter.whole_trials if trial.loss is not None]
    values.sort(key=lambda own: float(np.linalg.norm(tuning.point(own))))
    return [Trial(values=own) for own in values[: least_trials(len(tuning.axes), is_guided=True)]]


def improve(
    tuning: Tuning, arm_hash: str, judgement: "Judgement", side: int, has_seeds_left: bool
) -> bool:
    """Narrow an allowance that blocks a verdict, unless a seed would do more. Returns whether the
    tuning has new trials or new values."""
    gain, half = judgement.paired.gains[side], judgement.paired.half_width(judgement.alpha)
    if tuning.is_frozen or (has_seeds_left and judgement.allowance(side) < WORTH_TRIALS * half):
        return False
    # More trials remove the doubt about a gain. A gain that is likely stays until the arm moves.
    may_move = gain.likely > max(half, gain.most / 3) and tuning.moves < MOST_MOVES
    if may_move and (best := best_values(tuning)) != tuning.values:
        tuning.moves += 1
        tuning.superseded.append(arm_hash)
        tuning.values = best
        return True
    return add_further_trials(tuning)


def add_further_trials(tuning: Tuning) -> bool:
    """Add the trials that would best narrow the allowance. Returns False if none are left."""
    keys, done = len(tuning.axes), tuning.whole_trials
    if tuning.is_frozen or not (bowl := bowl_of(tuning)):
        return False
    trials = _untried(tuning, done, _next_points(tuning, done, bowl, keys), is_short=False)
    trials = trials[: most_trials(keys) - len(done)]
    tuning.trials += trials
    return bool(trials)


def best_values(tuning: Tuning) -> Values | None:
    """Returns the lowest point of the fit among the trials, or None if all have diverged."""
    if tuning.is_grid:
        return trial.values if (trial := best_trial(tuning)) else None
    bowl = bowl_of(tuning)
    return tuning.values_at(bowl.best) if bowl else None


def _next_points(tuning: Tuning, done: list[Trial], bowl: Bowl, count: int) -> list[Array]:
    """Returns a point on each open side, and the most telling ones if those are too few."""
    # Going at most half way to a value that diverged closes in on a cliff.
    low, high = (bowl.tried + bowl.walls) / 2
    for key, axis in enumerate(tuning.axes.values()):
        if axis.is_linear and bowl.walls[0, key] == axis.position(0):
            low[key] = axis.position(0)
    points: list[Array] = []
    for key, side in bowl.open_sides():
        # One trial moves in all open keys. After a divergence each gets its own, to tell which.
        if not points or bowl.broken or points[-1][key] != bowl.best[key]:
            points.append(bowl.best.copy())
        sign, edge = 2 * side - 1, bowl.tried[side, key]
        move = np.clip(sign * (bowl.aim[key] - edge) + OVERSHOOT, 0.5, LONGEST_MOVE)
        points[-1][key] = np.clip(edge + sign * move, low[key], high[key])
    if len(points) >= count:
        return points
    candidates = np.clip(bowl.best + _offsets(len(low)), *np.clip(bowl.limits, low, high))
    for key, axis in enumerate(tuning.axes.values()):
        possible = {at: axis.position(axis.value(at)) for at in set(candidates[:, key].tolist())}
        candidates[:, key] = [possible[at] for at in candidates[:, key]]
    while len(points) < count:
        taken = np.array([*(tuning.point(trial.values) for trial in done), *points])
        candidates = candidates[np.abs(candidates[:, None] - taken).max(2).min(1) > 0.1]
        if not len(candidates):
            break
        points.append(candidates[bowl.most_telling(candidates, points)])
    return points


def _offsets(keys: int) -> Array:
    if len(OFFSETS) ** keys > MOST_CANDIDATES:
        return np.random.RandomState(0).choice(OFFSETS, (MOST_CANDIDATES, keys))
    return np.stack(np.meshgrid(*[OFFSETS] * keys), axis=-1).reshape(-1, keys)


def _untried(tuning: Tuning, done: list[Trial], points: list[Array], is_short: bool) -> list[Trial]:
    trials: list[Trial] = []
    for values in map(tuning.values_at, points):
        if all(values != trial.values for trial in (*done, *trials)):
            trials.append(Trial(values=values, is_short=is_short))
    return trials
