"""Open a language model's run, and train it."""

from satlab.data.corpus import Corpus
from satlab.data.facts import Planter
from satlab.data.prepare import prepare
from satlab.data.summary import repeats
from satlab.data.tokenizers.stored import save_tokenizer
from satlab.errors import SatlabError
from satlab.interop.special_tokens import read_special_tokens
from satlab.interop.weights import check_pretrained
from satlab.log import log
from satlab.runs.claims import Claim
from satlab.runs.copies import save_copies
from satlab.runs.folder import RunFolder
from satlab.runs.provenance import plugin_libraries
from satlab.runs.record import AuditRecord, DataSource, RunRecord
from satlab.runs.task import Task
from satlab.runtime.checkpoints import saved_steps
from satlab.runtime.world import World
from satlab.spec.plan import RunPlan
from satlab.training.active_run import ActiveRun, create_folder, new_record, note_changes
from satlab.training.callbacks import build_callbacks
from satlab.training.extension import inherit
from satlab.training.fit import fit
from satlab.training.groups import ParameterGroups
from satlab.training.kernel_choice import choose_kernels
from satlab.training.module import TrainingModule
from satlab.training.objectives import check_objective
from satlab.training.optimizer_check import check_optimizer
from satlab.training.preflight import audit_once, check_declared_counts
from satlab.training.settings import Settings, choose_precision, choose_settings


def train_language_model(task: Task[RunPlan], world: World, claim: Claim | None) -> RunRecord:
    plan, corpus = task.plan, _corpus(task)
    audit = None
    if world.is_leader:
        _introduce(plan, corpus)
        if plan.config.pretrained and not task.record():
            check_pretrained(plan.config, plan.model)
        check_declared_counts(plan)
        if "objective" in plan.plugins:
            check_objective(plan)
        build_callbacks(plan)  # so that a faulty one leaves no run folder behind
        audit = audit_once(plan, task.study, has_begun=task.record() is not None)
    precision = world.from_leader(lambda: choose_precision(task, world.device))
    kernels = choose_kernels(plan, world, precision)
    settings = world.from_leader(
        lambda: choose_settings(task, world, corpus.val_tokens, precision, kernels)
    )
    if plugin := plan.plugins.get("optim"):
        check_optimizer(plan.config.optim, plugin, settings.layout, world)
    folder, record = world.from_leader(lambda: _open(task, corpus, world, settings, audit))
    fit(ActiveRun(plan, corpus, world, claim, folder, record, settings), TrainingModule)
    return record


def _corpus(task: Task[RunPlan]) -> Corpus:
    config = task.plan.config
    corpus = Corpus(task.data, config.data.weights) if task.data.exists() else prepare(config)
    if corpus.fingerprint != task.fingerprint:
        raise SatlabError(
            f"{task.data} is not on this node, and preparing it here gives other tokens. "
            "Put cache_dir on a file system that the nodes share."
        )
    return corpus


def _introduce(plan: RunPlan, corpus: Corpus) -> None:
    counts, groups = plan.counts, ParameterGroups.of(plan)
    active = f", {counts.params_active:,} active" if counts.body.inactive else ""
    log.info(
        f"{counts.params:,} parameters ({counts.params_non_embedding:,} non-embedding{active}), "
        f"{plan.steps:,} steps of {plan.config.batch.tokens:,} tokens.\n"
        f"Match: {plan.match_report()}.\n"
        f"Groups: {groups}."
    )
    for warning in groups.warnings:
        log.warning(f"Warning: {warning}")
    if "objective" in plan.plugins:
        log.info(f"Objective: {plan.objective_report()}.")
    if plan.config.pretrained:
        log.info(f"Pretrained: {plan.config.pretrained}, at optim.lr={plan.config.optim.lr:g}.")
    if plan.config.facts.count:
        log.info(f"Facts: {Planter(plan.config, corpus.tokenizer)}.")
    for note in (*plan.notes(), *repeats(corpus, plan.tokens)):
        log.info(f"Note: {note}")


def _open(
    task: Task[RunPlan], corpus: Corpus, world: World, settings: Settings, audit: AuditRecord | None
) -> tuple[RunFolder, RunRecord]:
    """The run's folder and record, which are created if the run is new."""
    plan, earlier = task.plan, task.folder().read_record() if task.record() else None
    record = earlier or _new_record(task, corpus, world, settings)
    if audit and (audit.outcome != "skipped" or not earlier):
        record.audit = audit

    def fill(draft: RunFolder) -> None:
        save_copies(draft.path, plan.all_plugins)
        save_tokenizer(corpus.tokenizer, draft.path)
        if plan.config.extend:
            inherit(task, draft, record)

    if not earlier:
        create_folder(task, record, fill)
    note_changes(record, world, settings)
    if not saved_steps(task.folder().checkpoints):  # Then nothing is left of an earlier attempt.
        record.kernels, record.plugin_libraries = {}, {}
    record.kernels = _joined(record.kernels, settings.kernels)
    record.plugin_libraries = _joined(record.plugin_libraries, plugin_libraries(plan))
    return task.folder(), record


def _joined(earlier: dict[str, list[str]], now: dict[str, str]) -> dict[str, list[str]]:
    """Add what is used now to what has trained the earlier steps."""
    added = {key: list(dict.fromkeys([*earlier.get(key, ()), used])) for key, used in now.items()}
    return earlier | added


def _new_record(task: Task[RunPlan], corpus: Corpus, world: World, settings: Settings) -> RunRecord:
    plan = task.plan
    return new_record(
        RunRecord,
        task,
        world,
        settings,
        params=plan.counts.params,
        params_non_embedding=plan.counts.params_non_embedding,
        params_active=plan.counts.params_active,
        flops_per_token=plan.counts.flops_per_token,
        flops_per_token_causal=plan.counts.flops_per_token_causal,
        causal_flops=plan.config.match.causal_flops,
        match={
            "reference": plan.config.match.reference,
            "measure": plan.matched.measure,
            "mismatch": plan.matched.mismatch,
        },
        val_fingerprint=corpus.val_fingerprint,
        val_text_fingerprint=corpus.val_text_fingerprint(),
        tokenizer_sha256=corpus.manifest.tokenizer_sha256,
        special_tokens=read_special_tokens(plan.config) if plan.config.pretrained else None,
        data_sources=_data_sources(corpus),
    )


def _data_sources(corpus: Corpus) -> dict[str, DataSource]:
    prepared = corpus.manifest.sources
    return {
        name: DataSource(
            origin=prepared[name].origin,
            revision=prepared[name].revision,
            weight=float(weight),
            train_tokens=len(train),
            val_tokens=len(val),
        )
        for name, weight, train, val in corpus.sources
    }
