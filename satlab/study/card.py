"""The card: an architecture's verdicts on loss, cost, length and tasks, as one table's lines."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from satlab.runs.evaluations import CACHE_PER_TOKEN, CARD_BATCH, STATE, length_metric, speed_metric
from satlab.runs.places import hide_in_override
from satlab.runs.sweeps import LINE, Role, Sweep
from satlab.study.baselines import Pairing
from satlab.study.differences import MATCHED_WITHIN, have_equal_time
from satlab.study.judging import reach_verdicts
from satlab.study.results import LOSS, Arm, Metric
from satlab.study.verdicts import Comparison, Verdict

LONGER, TIMED_AT = (2, 4, 8), 4  # times the training context


class Line(NamedTuple):
    """A line without a verdict stays on the card, since leaving it out could flatter the arm."""

    title: str
    verdict: Verdict | None
    shortfall: str = ""  # why it has no verdict, or how its arms are not what the title says


class Card(NamedTuple):
    name: str
    baseline: str
    settings: list[str]  # that tell it from the study's other cards
    losses: list[Line]
    measured: list[Line]
    tasks: list[Line]

    @property
    def first(self) -> Verdict | None:
        """The verdict on the runs whose costs and lengths are measured."""
        return self.losses[0].verdict if self.losses else None


def make_cards(main: Comparison, tests: Collection[str]) -> tuple[list[Card], list[Comparison]]:
    """Returns each architecture's card, and the comparisons that its costs and lengths add."""
    has_cards = main.results.is_recorded and main.asked == Metric(LOSS)
    cards = list(_trained_cards(main)) if has_cards else []
    pairs = list(dict.fromkeys(card.first.both for card in cards if card.first))
    baselines = list(dict.fromkeys(baseline for _, baseline in pairs))
    names = (name for arm in baselines for name in _titles(arm) if arm.final(name))
    further = []
    if metrics := list(map(Metric, dict.fromkeys(names))):
        pairing = Pairing(baselines, pairs)
        further = reach_verdicts(main.results, pairing, metrics, LOSS, tests=tests)
    found = {(own.asked.name, v.both): v for own in further for v in own.verdicts}
    for card in cards:
        if not (first := card.first):
            continue
        for name, title in _titles(first.baseline).items():
            verdict = found.get((name, first.both))
            if verdict and (verdict.paired or verdict.obstacle):
                card.measured.append(Line(title, verdict))
            elif reason := first.baseline.why_lacking(name):
                card.measured.append(Line(title, None, f"{card.baseline} {reason}"))
            else:
                card.measured.append(Line(title, None, "it has not been measured"))
    return cards, further


def _trained_cards(main: Comparison) -> Iterator[Card]:
    """Yields the card of each arm and command, with the lines that need no measuring."""
    verdicts = {verdict.hashes: verdict for verdict in main.verdicts}
    sweeps = [own for own in main.results.sweeps if any(LINE in role.cell for role in own.roles)]
    cards = {}
    for sweep in sweeps:
        apart = [own for own in _given(sweep) if any(own not in _given(s) for s in sweeps)]
        settings = [hide_in_override(own, main.results.path) for own in apart]
        places: dict[tuple[str, str], list[tuple[Role, Role]]] = {}
        for role in sweep.roles:
            rest = [f"{key}={value}" for key, value in role.cell.items() if key != LINE]
            for base in sweep.roles:
                if base.cell == role.cell and base is not role:
                    names = ",".join([role.name, *rest]), base.name
                    places.setdefault(names, []).append((role, base))
        for names, own in places.items():
            found = [verdicts.get((role.arm_hash, base.arm_hash)) for role, base in own]
            if any(found):
                lines = [
                    (both[0].task, _line(*both, v)) for both, v in zip(own, found, strict=True)
                ]
                losses = [line for task, line in lines if not task]
                tasks = [line for task, line in lines if task]
                cards[(names, *apart)] = Card(*names, settings, losses, [], tasks)
    yield from cards.values()


def _given(sweep: Sweep) -> list[str]:
    given = [f"sweep={sweep.file.name}", *sweep.file.given] if sweep.file else []
    return [line for line in given if not line.startswith("arch=")]


def _titles(baseline: Arm) -> dict[str, str]:
    """The title of each metric that the card takes from `eval`."""
    context = baseline.record.definition["seq_len"]
    titles = {CACHE_PER_TOKEN: "Cache, bytes per token", STATE: "State, bytes"}
    for phase, word in (("prefill", "Prefill"), ("decode", "Decoding")):
        metric = speed_metric(phase, TIMED_AT * context, CARD_BATCH)
        titles[metric] = f"{word} at {TIMED_AT * context:,} tokens, tokens/s"
    for times in LONGER:
        titles[length_metric(times * context, "loss")] = f"Loss at {times} x the context"
    return titles


def _line(role: Role, base: Role, verdict: Verdict | None) -> Line:
    line = role.cell[LINE]
    title = f"Loss at equal {line}" if line in ("parameters", "FLOPs", "time") else f"Loss, {line}"
    if role.task:
        title = f"Seeds that solve {line}"
    if role.arm_hash == base.arm_hash:
        return Line(title, None, "the two are the same model here")
    if not verdict:
        held = (f"for {side.name} {side.held_back}" for side in (role, base) if side.held_back)
        return Line(title, None, next(held, "its runs are missing"))
    lacking = ", ".join(filter(None, map(_lacking_mixers, verdict.both)))
    if role.task and lacking:  # A hybrid that has lost its attention would fail recall for that.
        return Line(title, None, lacking)
    return Line(title, verdict, ", ".join(filter(None, [lacking, _inequality(line, verdict)])))


def _lacking_mixers(arm: Arm) -> str:
    arch, layers = arm.config.arch, len(arm.record.definition["model"]["layers"])
    absent = [mixer for mixer in arch.parts["mixer"] if mixer not in arch.stack(layers)]
    return f"{layers} layers leave no room for {' or '.join(absent)}" if absent else ""


def _inequality(line: str, verdict: Verdict) -> str:
    """A model that matching cannot change is the same arm in several lines."""
    arm, baseline = verdict.both
    if line == "time":
        return "" if have_equal_time(arm, baseline) else "unequal time"
    ratios: dict[str, Sequence[float]] = {
        "parameters": [
            arm.record.params_non_embedding / baseline.record.params_non_embedding,
            arm.record.params / baseline.record.params,
        ],
        "FLOPs": [arm.flops / baseline.flops],
    }
    if line not in ratios or any(abs(ratio - 1) <= MATCHED_WITHIN for ratio in ratios[line]):
        return ""
    return f"{ratios[line][0]:.2f} times the {line}"
