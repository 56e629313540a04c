"""How likely a model finds continuations of contexts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from satlab.evaluation.decoding import Decoder, in_passes
from satlab.evaluation.loaded_model import LoadedModel

LOGIT_ROWS = 512

Pair = tuple[Sequence[int], Sequence[int]]


@dataclass
class Score:
    log_likelihood: float = 0.0
    is_greedy: bool = True  # whether each token was the likeliest
    was_cut: bool = False  # whether a token could not see all that came before it


class _Piece(NamedTuple):
    shared: tuple[int, ...]  # goes through the model once, however many pieces begin with it
    inputs: Sequence[int]
    targets: Sequence[int]  # of the last inputs
    score: Score


def score_pairs(loaded: LoadedModel, pairs: Sequence[Pair]) -> list[Score]:
    scores = [
        Score(was_cut=len(context) + len(answer) - 1 > loaded.seq_len) for context, answer in pairs
    ]
    pieces = [
        piece
        for pair, score in zip(pairs, scores, strict=True)
        for piece in _cut(loaded, pair, score)
    ]
    pieces.sort(
        key=lambda piece: (len(piece.shared), piece.shared, len(piece.inputs)), reverse=True
    )
    lengths = [(len(piece.shared), len(piece.inputs)) for piece in pieces]
    for rows in tqdm(list(in_passes(loaded, lengths)), "Scoring", leave=False, disable=None):
        _score_pass(loaded, pieces[rows])
    return scores


def _cut(loaded: LoadedModel, pair: Pair, score: Score) -> Iterator[_Piece]:
    """A context loses its start. A continuation that is itself too long goes in parts, each with
    at least half a context before it."""
    (context, continuation), limit = pair, loaded.seq_len
    size = limit if len(continuation) <= limit else math.ceil(limit / 2)
    for at in range(0, len(continuation), size):
        targets = continuation[at : at + size]
        inputs = [*context, *continuation[: at + size]][-limit - 1 : -1]
        # A plug-in need not respect documents, nor keep a cache whose rows can be picked.
        shared = 0 if loaded.model.spec.plugins else len(inputs) - len(targets)
        yield _Piece(tuple(inputs[:shared]), inputs[shared:], targets, score)


def _score_pass(loaded: LoadedModel, pieces: Sequence[_Piece]) -> None:
    rows = {
        shared: row for row, shared in enumerate(dict.fromkeys(piece.shared for piece in pieces))
    }
    inputs = pad_sequence([torch.tensor(piece.inputs) for piece in pieces], True)
    if any(rows):
        decoder = Decoder(loaded, list(rows))
        decoder.select([rows[piece.shared] for piece in pieces])
        hidden = decoder.feed(inputs)
    else:  # Nothing is shared, so no cache is needed.
        with loaded.running():
            hidden = loaded.model.hidden_states(inputs.to(loaded.device))
    spans = (slice(len(piece.inputs) - len(piece.targets), len(piece.inputs)) for piece in pieces)
    states = torch.cat([row[span] for row, span in zip(hidden, spans, strict=True)])
    targets = torch.tensor([n for piece in pieces for n in piece.targets], device=loaded.device)
    found = []
    for part, wanted in zip(states.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True):
        log_probs = loaded.logits(part).log_softmax(-1)
        picked = log_probs.gather(1, wanted[:, None])[:, 0]
        found.append(torch.stack((picked, log_probs.argmax(-1) != wanted), dim=1))
    by_piece = torch.cat(found).cpu().double().split([len(piece.targets) for piece in pieces])
    for piece, own in zip(pieces, by_piece, strict=True):
        log_likelihood, misses = own.sum(0).tolist()
        piece.score.log_likelihood += log_likelihood
        piece.score.is_greedy &= not misses
