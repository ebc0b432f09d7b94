"""The index of runs, against a search by brute force."""

import numpy as np
import pytest

from affix.engine.requests.run_index import RunIndex, fingerprints

WINDOW, SPACING = 16, 32
SURE = WINDOW + SPACING - 1


def index_of(texts):
    index = RunIndex()
    for name, text in texts.items():
        index.add([name], fingerprints(text, WINDOW, SPACING))
    return index


def runs(index, texts, prompt, compared=None):
    def worth(_, run):
        if compared is not None:
            compared.append(run.end - run.start)
        return (run.end - run.start) * (run.end - run.start >= SURE)

    return [*index.runs(prompt, fingerprints(prompt, WINDOW, SPACING), texts.get, worth)]


@pytest.mark.parametrize("seed", range(5))
def test_every_planted_run_is_found_whole_through_additions_and_removals(seed):
    draw = np.random.default_rng(seed)
    texts = {n: draw.integers(1, 256, draw.integers(60, 900), np.uint8) for n in range(200)}
    index = index_of(texts)
    for name in range(150):
        index.remove(name)
    extra = {n: draw.integers(1, 256, 300, np.uint8) for n in range(200, 210)}
    joined = fingerprints(np.concatenate([*extra.values()]), WINDOW, SPACING)
    size = index.nbytes
    index.add([*extra], joined, range(0, 3000, 300))
    texts |= extra
    assert index.nbytes < size / 2

    pieces, expected, at = [], [], 0
    for name in draw.integers(100, 210, 40).tolist():
        length = int(draw.integers(SURE, len(texts[name]) + 1))
        start = int(draw.integers(len(texts[name]) - length + 1))
        pieces += [texts[name][start : start + length], np.zeros(1, np.uint8)]
        expected += [(name, (at, at + length, start - at))] * (name >= 150)
        at += length + 1
    assert runs(index, texts, np.concatenate(pieces)) == expected


def test_of_texts_with_one_opening_the_longest_run_wins():
    draw = np.random.default_rng(0)
    header = draw.integers(256, size=200, dtype=np.uint8)
    texts = {n: np.append(header, draw.integers(256, size=300, dtype=np.uint8)) for n in range(3)}
    assert runs(index_of(texts), texts, texts[0]) == [(0, (0, 500, 0))]


@pytest.mark.parametrize("period", [1, 7, 100, 5000])
def test_repetitive_input_stays_linear(period):
    unit = np.random.default_rng(period).integers(256, size=period, dtype=np.uint8)
    texts = {n: np.resize(unit, 20_000 + n) for n in range(20)}
    compared = []
    found = runs(index_of(texts), texts, np.resize(unit, 10**6), compared)
    assert found and sum(compared) <= 8 * 10**6 and len(compared) <= 10**6 / 8
