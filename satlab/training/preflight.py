"""The checks before an arm is trained: its counts, and the quick audit."""

import time
from pathlib import Path

from satlab.errors import SatlabError
from satlab.evaluation.audit.contract import Breach, check_counts, check_documents
from satlab.evaluation.audit.small_copy import failures_explained, quick_audit, small_copy
from satlab.log import log
from satlab.runs.provenance import current_code
from satlab.spec.plan import RunPlan

AUDITED = ".audited"


def check_declared_counts(plan: RunPlan) -> None:
    """A plug-in's own `count` decides the match and the reported size, so it must be right."""
    if plan.model.plugins:
        try:
            check_counts(plan.model)
        except Breach as breach:
            raise SatlabError(
                f"{plan.config.label} was not trained. {breach} "
                "Correct the plug-in's `count`, or remove it to have the part measured."
            ) from None


def audit_once(plan: RunPlan, study: Path, arm_hash: str) -> None:
    """The audit runs once for each arm of a study, and again if satlab's code changes."""
    config = plan.config
    passed = study / AUDITED / f"{arm_hash}-{current_code().source_sha256[:16]}"
    if not config.audit or passed.exists():
        return
    began, small = time.monotonic(), small_copy(config.arch, plan.model)
    result = quick_audit(small, config.seq_len)
    if not result.is_clean:
        raise SatlabError(
            f"{config.label} was not trained: the audit of a small copy, with the layers "
            f"{', '.join(layer.mixer for layer in small.layers)}, "
            f"{'found a leak' if result.leak else 'was inconclusive'}. "
            f"{result.leak or ' '.join(result.doubts)} audit=false trains it all the same."
        )
    if small.plugins and config.mask_documents:
        with failures_explained(small):
            try:
                check_documents(small)
            except Breach as breach:
                raise SatlabError(
                    f"{config.label} was not trained: with mask_documents=true, no part may read "
                    f"before `context.first`. {breach} audit=false trains it all the same."
                ) from None
    log.info(f"Audit: a small copy sees no future token ({time.monotonic() - began:.1f} s).")
    passed.parent.mkdir(exist_ok=True)
    passed.touch()
