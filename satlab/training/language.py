"""Open a language model's run, and train it."""

from satlab.data.corpus import Corpus
from satlab.data.facts import Planter
from satlab.data.summary import repeats
from satlab.data.tokenizers.stored import save_tokenizer
from satlab.interop.weights import check_pretrained
from satlab.kernels.check import PLAIN
from satlab.runs.claims import Claim
from satlab.runs.folder import RunFolder
from satlab.runs.plugins import save_sources
from satlab.runs.record import DataSource, RunRecord
from satlab.runtime.checkpoints import saved_steps
from satlab.runtime.world import World
from satlab.spec.plan import Plan
from satlab.training.extension import inherit
from satlab.training.fit import fit
from satlab.training.job import create_folder, new_record, note_changes
from satlab.training.kernel_choice import choose_kernels
from satlab.training.module import LanguageJob, LanguageModel
from satlab.training.preflight import audit_once, check_declared_counts
from satlab.training.settings import Settings, choose_precision, choose_settings
from satlab.training.task import LanguageTask


def fit_language_model(task: LanguageTask, world: World, claim: Claim | None) -> RunRecord:
    corpus = task.corpus()
    if world.place.is_leader:
        _introduce(task.plan, corpus)
        if task.plan.config.pretrained and not task.record():
            check_pretrained(task.plan.config, task.plan.model)
        check_declared_counts(task.plan)
        audit_once(task.plan, task.study, task.arm_hash)
    precision = world.from_leader(lambda: choose_precision(task, world.device))
    kernels = choose_kernels(task.plan, world, precision)
    settings = world.from_leader(
        lambda: choose_settings(task, world, corpus.val_tokens, precision, kernels)
    )
    folder, record = world.from_leader(lambda: _open(task, corpus, world, settings))
    fit(LanguageJob(task.plan, world, claim, folder, record, settings, corpus), LanguageModel)
    return record


def _introduce(plan: Plan, corpus: Corpus) -> None:
    print(
        f"{plan.counts.params:,} parameters ({plan.counts.params_non_embedding:,} non-embedding), "
        f"{plan.steps:,} steps of {plan.config.batch.tokens:,} tokens.\n"
        f"Match: {plan.match_report()}."
    )
    if plan.config.pretrained:
        print(f"Pretrained: {plan.config.pretrained}, at optim.lr={plan.config.optim.lr:g}.")
    if plan.config.facts.count:
        print(f"Facts: {Planter(plan.config, corpus.tokenizer)}.")
    for note in (*plan.notes(), *repeats(corpus, plan.tokens)):
        print(f"Note: {note}")


def _open(
    task: LanguageTask, corpus: Corpus, world: World, settings: Settings
) -> tuple[RunFolder, RunRecord]:
    """Creates the run's folder if it is new."""
    plan, earlier = task.plan, task.record()
    record = earlier or _new_record(task, corpus, world, settings)

    def fill(draft: RunFolder) -> None:
        save_sources(draft, plan.model)
        save_tokenizer(corpus.tokenizer, draft.path)
        if plan.config.extend:
            inherit(task, draft, record)

    if not earlier:
        create_folder(task, record, fill)
    note_changes(record, world, settings)
    _note_kernels(record, settings.kernels, has_begun=bool(saved_steps(task.folder().checkpoints)))
    return task.folder(), record


def _note_kernels(record: RunRecord, kernels: dict[str, str], has_begun: bool) -> None:
    """Beside those of its earlier steps. A run from before they were recorded used plain torch."""
    for mixer, kernel in kernels.items():
        earlier = record.kernels.get(mixer, [PLAIN]) if has_begun else []
        record.kernels = record.kernels | {mixer: list(dict.fromkeys([*earlier, kernel]))}


def _new_record(task: LanguageTask, corpus: Corpus, world: World, settings: Settings) -> RunRecord:
    plan = task.plan
    return new_record(
        RunRecord,
        task,
        world,
        settings,
        params=plan.counts.params,
        params_non_embedding=plan.counts.params_non_embedding,
        flops_per_token=plan.counts.flops_per_token,
        flops_per_token_causal=plan.counts.flops_per_token_causal,
        match={
            "reference": plan.config.match.reference,
            "measure": plan.matched.measure,
            "mismatch": plan.matched.mismatch,
        },
        val_fingerprint=corpus.val_fingerprint,
        val_text_fingerprint=corpus.val_text_fingerprint(),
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
