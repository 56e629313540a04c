"""Tune each arm at its smallest size and budget, and carry the result up to the others."""

from collections.abc import Mapping, Sequence

from satlab.errors import SatlabError
from satlab.spec.plan import RunPlan
from satlab.sweep.branches import trunk_of


def family_of(name: str, cell: Mapping[str, str]) -> str:
    """What an arm's runs at all sizes and budgets have in common."""
    scales = ("rung", "size", "budget")
    return repr(
        (name, {k: value for k, value in cell.items() if k.partition(".")[0] not in scales})
    )


def tuned_in_place_of(
    plans: Mapping[str, RunPlan], families: Mapping[str, str], carry: bool, branch: bool
) -> dict[str, str]:
    """For each arm, the one whose trials decide its values. A trunk can have only one rate."""

    def group(key: str) -> object:
        return families[key] if carry else trunk_of(plans[key]) if branch else key

    smallest: dict[object, str] = {}
    for key in sorted(plans, key=lambda key: (plans[key].counts.params, plans[key].tokens)):
        smallest.setdefault(group(key), key)
    return {key: smallest[group(key)] for key in plans}


def check_base(plans: Sequence[RunPlan]) -> None:
    """With each size as its own base, muP would scale nothing."""
    unset = [
        plan
        for plan in plans
        if plan.config.param.name != "standard" and not plan.config.param.base
    ]
    if len({(plan.config.size.d_model, plan.config.size.layers) for plan in unset}) > 1:
        raise SatlabError(
            f"To carry values from one size to another, param={unset[0].config.param.name} needs "
            "param.base. Name the smallest size there."
        )


def check_same_base(plan: RunPlan, tuned: RunPlan) -> None:
    """Matching may give each size another base, and the carried rates would then be misscaled."""
    if plan.config.param.name == "standard":
        return
    own, theirs = ((side.model.base or side.model).d_model for side in (plan, tuned))
    if own != theirs:
        raise SatlabError(
            f"{plan.config.label} scales its learning rates from a width of {own}, but those "
            f"of {tuned.config.label} hold at {theirs}. Matching has given them different bases. "
            "Name a size in param.base, or give its d_model, layers, heads and d_ff."
        )
