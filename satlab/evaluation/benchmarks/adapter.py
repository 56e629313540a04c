"""The adapter through which lm-evaluation-harness queries a loaded model."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from satlab.errors import SatlabError
from satlab.evaluation.benchmarks.passages import cut_passage
from satlab.evaluation.decoding import Sampler, continue_prompts, in_passes
from satlab.evaluation.loaded_model import LoadedModel
from satlab.evaluation.scoring import Pair, Score, score_pairs

SAMPLING = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0}


class Adapter(TemplateLM):
    """This back end tokenizes, cuts and stops as the harness's own for Transformers does.

    Only the passages of the retrieval tasks are cut in another way.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__()
        self.loaded = loaded
        self.cut: defaultdict[str, set[int]] = defaultdict(set)  # each task's items
        self.shortened: defaultdict[str, set[int]] = defaultdict(set)

    @property
    def eot_token_id(self) -> int:
        return self.loaded.tokenizer.separator

    @property
    def prefix_token_id(self) -> int:
        return self.loaded.first_token

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        start = () if add_special_tokens is False else self.loaded.start_tokens
        return [*start, *self.loaded.encode(string)]

    def pair(self, context: str, continuation: str) -> Pair:
        if context:
            before, after = self._encode_pair(context, continuation)
        else:
            before, after = [], self.loaded.encode(continuation)
        if context and not after:  # It has merged into the context's last token.
            text = context.rstrip()
            before = self.tok_encode(text)
            after = self.loaded.encode(context[len(text) :] + continuation)
        if not after:
            raise SatlabError(f"The continuation {continuation!r} has no token of its own.")
        return before or [self.prefix_token_id], after

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        scores = self._loglikelihood_tokens([self.pair(*request.args) for request in requests])
        for request, score in zip(requests, scores, strict=True):
            self._note(request, score.was_cut)
        return [(score.log_likelihood, score.is_greedy) for score in scores]

    def _loglikelihood_tokens(self, requests: Sequence[Pair], **_: Any) -> list[Score]:
        return score_pairs(self.loaded, requests)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        windows = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            rolled = get_rolling_token_windows(tokens, self.prefix_token_id, self.loaded.seq_len, 1)
            windows.append(list(map(make_disjoint_window, rolled)))
            self._note(request, len(windows[-1]) > 1)
        scores = iter(self._loglikelihood_tokens([pair for own in windows for pair in own]))
        return [sum(score.log_likelihood for score in islice(scores, len(own))) for own in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups = defaultdict(list)
        for number, request in enumerate(requests):
            options = request.args[1]
            _, _, wanted = _read_options(options)
            prompt = self._fitted(request, self.loaded.seq_len - self._new_tokens(wanted))
            # A plug-in need not respect documents, so its prompts are not padded.
            length = len(prompt) if self.loaded.model.spec.plugins else 0
            groups[json.dumps(options, sort_keys=True), length].append((number, prompt))
        answers = [""] * len(requests)
        with tqdm(desc="Generating", total=len(requests), leave=False, disable=None) as progress:
            for (options, _), group in groups.items():
                sampler, until, wanted = _read_options(json.loads(options))
                new = self._new_tokens(wanted)
                group.sort(key=lambda item: -len(item[1]))
                lengths = [(len(prompt), new) for _, prompt in group]
                for batch in (group[rows] for rows in in_passes(self.loaded, lengths)):
                    found = self._answer([prompt for _, prompt in batch], sampler, until, new)
                    for (number, _), (text, ended) in zip(batch, found, strict=True):
                        answers[number] = text
                        if new < wanted and not ended:
                            request = requests[number]
                            self.shortened[request.task_name].add(request.doc_id)
                    progress.update(len(batch))
        return answers

    def _new_tokens(self, wanted: int) -> int:
        """The most tokens for an answer. The harness's 256 could leave no room for a prompt."""
        return min(wanted, self.loaded.seq_len // 2)

    def _fitted(self, request: Instance, room: int) -> list[int]:
        """The request's prompt, in at most `room` tokens."""
        text, start = request.args[0], self.loaded.start_tokens
        prompt = self.loaded.prompt(text)
        if len(prompt) <= room:
            return prompt
        self._note(request, was_cut=True)
        task = str(request.task_name)
        kept = cut_passage(task, request.doc, text, self.loaded.encode, room - len(start))
        return [*start, *kept] if kept else prompt[-room:]

    def _answer(
        self, prompts: list[list[int]], sampler: Sampler, until: list[str], most: int
    ) -> list[tuple[str, bool]]:
        """Each answer's text, and whether that came to its end."""
        tokenizer = self.loaded.tokenizer
        special = set(np.flatnonzero(tokenizer.byte_lengths == 0).tolist())
        # The harness also stops where a model spells its end token out, and at a special token
        # that a task names.
        until = [*until, tokenizer.decode(np.array([tokenizer.separator]))]
        ends = self.loaded.end_tokens | {
            token for token in special if tokenizer.decode(np.array([token])) in until
        }
        kept: list[list[int]] = [[] for _ in prompts]
        answers = [("", False)] * len(prompts)
        for tokens in islice(continue_prompts(self.loaded, prompts, sampler), most):
            for row, token in enumerate(tokens):
                if not answers[row][1]:
                    kept[row] += [] if token in special else [token]
                    text = tokenizer.decode(np.array(kept[row], np.int64))
                    answer = postprocess_generated_text(text, until, None)
                    answers[row] = answer, answer != text or token in ends
            if all(ended for _, ended in answers):
                break
        return answers

    def _note(self, request: Instance, was_cut: bool) -> None:
        if was_cut:
            self.cut[request.task_name].add(request.doc_id)


def _read_options(given: dict[str, Any]) -> tuple[Sampler, list[str], int]:
    options = normalize_gen_kwargs(given)
    if lacked := [k for k, v in options.items() if k not in SAMPLING and v != NEUTRAL.get(k)]:
        raise SatlabError(f"It generates with {', '.join(lacked)}, which satlab lacks.")
    sampler = Sampler()
    if options["do_sample"]:
        top_k = options.get("top_k") or 0
        temperature, top_p = options.get("temperature", 1.0), options.get("top_p", 1.0)
        sampler = Sampler(temperature, top_k if top_k > 0 else None, top_p)
    return sampler, [stop for stop in options["until"] if stop], options["max_gen_toks"]
