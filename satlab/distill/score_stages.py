"""Score finished stages, one after another in this process, so that their speeds compare."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from satlab.distill.models.loading import load_language_teacher
from satlab.distill.pairs.bitext import load_bitext
from satlab.distill.scores import saved_scores
from satlab.distill.scoring import score_language_model, score_translator
from satlab.distill.spec.plan import Source
from satlab.distill.training.job import DistillJob
from satlab.files import digest
from satlab.log import log
from satlab.spec.plan import HASH_LENGTH


def score_all(jobs: Sequence[DistillJob], source_at: Callable[[Path], Source]) -> None:
    load_teacher = cache(load_language_teacher)
    for job in jobs:
        config, folder = job.plan.config, job.folder()
        teacher = job.plan.teacher or source_at(folder.path)
        bitext = None if config.run else load_bitext(job.data)
        settings = (
            [bitext.test.model_dump(), config.beam] if bitext else [job.plan.students[0].slots]
        )
        if (key := digest([teacher.weights, *settings])[:HASH_LENGTH]) in saved_scores(folder):
            continue
        log.info(f"Scoring {job.title}.")
        if bitext:
            score = score_translator(folder, bitext, config.beam, key)
        else:
            loaded = load_teacher(job.data, teacher.weights, config.trust_plugins, config.cache_dir)
            score = score_language_model(folder, loaded, key)
        score.save(folder)
