"""The search for held-out text, against one that tries every window."""

import sys

import numpy as np
import pytest

from satlab.data import stretches
from satlab.data.excision import Excision, without_spaces
from satlab.data.stretches import HeldOutIndex


def naive_cover(text, held, shortest):
    known = {held[at : at + shortest].tobytes() for at in range(len(held) - shortest + 1)}
    covered = np.zeros(len(text), bool)
    for at in range(len(text) - shortest + 1):
        if text[at : at + shortest].tobytes() in known:
            covered[at : at + shortest] = True
    return covered


@pytest.mark.parametrize(
    ("dtype", "symbols", "shortest"),
    [("u1", 4, 200), ("u1", 200, 200), ("<u2", 257, 240), ("<u2", 50_000, 64), ("<u4", 10**5, 71)],
)
def test_it_finds_what_a_search_of_every_window_finds(monkeypatch, dtype, symbols, shortest):
    monkeypatch.setattr(stretches, "CHUNK_WINDOWS", 100)
    found = 0
    for seed in range(30):
        draws = np.random.default_rng(seed)
        held = draws.integers(symbols, size=3000).astype(dtype)
        held[2000 : 2000 + shortest // 2] = held[500 : 500 + shortest // 2]
        parts = []
        for length in [*(shortest + draws.integers(-3, 4, 5)), draws.integers(1500)]:
            start = draws.choice(
                [0, len(held) - length, *draws.integers(len(held) - length, size=4)]
            )
            filler = draws.integers(symbols, size=draws.integers(100)).astype(dtype)
            parts += [held[start : start + length], filler]
        text = np.concatenate(parts[:-1])
        documents = np.split(held, np.sort(draws.integers(len(held), size=40)))
        covered = np.zeros(len(text), bool)
        for start, stop, held_start in HeldOutIndex(documents, shortest, [[text]]).find(text):
            assert text[start:stop].tolist() == held[held_start:][: stop - start].tolist()
            covered[start:stop] = True
        assert covered.tolist() == naive_cover(text, held, shortest).tolist()
        found += covered.sum()
    assert found > 60 * shortest


def test_every_kind_of_white_space_is_passed_over():
    spaces = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]
    ink = "aé“…。あ\u2040😀"
    assert without_spaces(ink.join([*spaces, "\ufeff"]).encode()).tobytes() == ink.encode() * len(
        spaces
    )


@pytest.mark.parametrize("unit", ["=", "-=", "0, ", "a line that is said again and again\n"])
def test_a_repeat_is_no_stretch_however_long(unit):
    run = unit * (10**6 // len(unit))
    assert Excision([f"Held out.{run}"], []).cut([f"Other{run}text.".encode()]) == {}


def test_a_held_out_text_shorter_than_a_window_finds_nothing():
    assert Excision(["ab"], [["ab" * 500]]).cut([b"ab" * 500, b""]) == {}
