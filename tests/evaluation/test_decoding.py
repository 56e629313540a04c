from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from satlab.data.tokenizers.stream import TextStream
from satlab.evaluation.decoding import Sampler, continue_prompts, continue_text
from satlab.evaluation.scoring import score_pairs
from tests.evaluation.helpers import BYTES, loaded_model_of
from tests.helpers import MIXERS, random_tokens
from tests.test_plugins import plugged

EVERY_MIXER = f"arch.mixers=[{','.join(MIXERS)}] size.layers=10 arch.values=selective"
TOKENS = random_tokens(60).tolist()


def naive_score(model, context, continuation):
    logits = model(torch.tensor([[*context, *continuation][:-1]]))[0, -len(continuation) :]
    picked = logits.log_softmax(-1)[range(len(continuation)), continuation]
    return picked.sum().item(), logits.argmax(-1).tolist() == continuation


@pytest.mark.parametrize(
    "overrides", [[EVERY_MIXER], plugged("Convolved", groups=1)], ids=["all", "plug-in"]
)
@pytest.mark.parametrize("micro", [2, 100])
def test_batched_scores_are_those_of_each_pair_alone(overrides, micro):
    loaded = loaded_model_of(*overrides, micro=micro)
    contexts = [TOKENS[at : at + n] for at, n in ((0, 1), (5, 2), (9, 7), (20, 7), (30, 12))]
    pairs = [(context, TOKENS[-n:]) for context in contexts for n in (1, 3, 5)]
    pairs.append((contexts[2], [loaded.model(torch.tensor([contexts[2]]))[0, -1].argmax().item()]))
    scores = score_pairs(loaded, pairs)
    for pair, score in zip(pairs, scores, strict=True):
        log_likelihood, is_greedy = naive_score(loaded.model, *pair)
        assert score.log_likelihood == pytest.approx(log_likelihood, rel=1e-9)
        assert (score.is_greedy, score.was_cut) == (is_greedy, False)
    assert scores[-1].is_greedy


def test_what_exceeds_the_context_is_cut_and_marked():
    loaded = loaded_model_of()
    fits, long_context, long_end = score_pairs(
        loaded, [(TOKENS[:n], TOKENS[n:end]) for n, end in ((15, 17), (16, 18), (2, 22))]
    )
    assert (fits.was_cut, long_context.was_cut, long_end.was_cut) == (False, True, True)

    def naive(*spans):
        return sum(naive_score(loaded.model, TOKENS[a:b], TOKENS[b:c])[0] for a, b, c in spans)

    assert long_context.log_likelihood == pytest.approx(naive((1, 16, 18)))
    assert long_end.log_likelihood == pytest.approx(naive((0, 2, 10), (1, 10, 18), (5, 18, 22)))


def test_prompts_of_unequal_length_continue_as_each_does_alone():
    loaded, prompts = loaded_model_of(EVERY_MIXER), [TOKENS[:1], TOKENS[3:12], TOKENS[20:24]]
    steps = list(islice(continue_prompts(loaded, prompts, Sampler()), 6))
    for prompt, new in zip(prompts, map(list, zip(*steps, strict=True)), strict=True):
        assert naive_score(loaded.model, prompt, new)[1]


def test_a_text_goes_on_past_the_context_without_exceeding_it():
    loaded, seen = loaded_model_of(), []
    loaded.model.blocks[0].register_forward_pre_hook(
        lambda _, given: seen.append(len(given[1].cos))
    )
    new = list(islice(continue_text(loaded, TOKENS[:20], Sampler()), 30))
    assert (len(new), max(seen)) == (30, 16)
    assert naive_score(loaded.model, [*TOKENS[12:20], new[0]], new[1:9])[1]


@pytest.mark.parametrize(
    ("heat", "k", "p"), [(0.5, 50, 1), (1.0, 5, 1), (2.0, 50, 0.7), (1.3, 9, 0.4)]
)
def test_sampling_has_the_probabilities_of_transformers(heat, k, p):
    logits = expected = 2 * torch.randn(7, 50, generator=torch.Generator().manual_seed(0)).double()
    for warper in (TemperatureLogitsWarper(heat), TopKLogitsWarper(k), TopPLogitsWarper(p)):
        expected = warper(None, expected)
    assert_close(Sampler(heat, k, p).probabilities(logits), expected.softmax(-1))


@given(st.text("a é中😀\n"), st.text("a é中😀\n"))
def test_a_stream_never_splits_a_character(prompt, text):
    stream = TextStream(BYTES, list(prompt.encode()))
    assert [piece for byte in text.encode() if (piece := stream.add(byte))] == list(text)


def test_generate_follows_its_seed_and_keeps_its_prompt(satlab, train):
    prompt, run = "Hello, it's ${me}: [é] <|endoftext|>", f"run={train()}"

    def generate(*options):
        return satlab("generate", run, f"prompt={prompt}", "max_tokens=20", *options).out

    assert generate("seed=1").startswith(prompt)
    assert generate("seed=1") == generate("seed=1") != generate("seed=2")
    assert generate("temperature=0") == generate("top_k=1") == generate("top_p=1e-9", "seed=3")
    assert "top_p=0 is not valid" in satlab("generate", run, "top_p=0").err
