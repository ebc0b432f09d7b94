"""Finds parts of documents among a prompt's tokens, and reads them as slices of those documents.

Texts are compared by their ink: their bytes without whitespace. So a chunk is found however it was
wrapped or indented, and only the tokens that differ from the document's are left to compute.
"""

import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from affix.engine.requests.layout import Layout, Private, Segment, Shared
from affix.engine.requests.run_index import (
    MIN_RUN_TOKENS,
    CommonRun,
    RunIndex,
    Symbols,
    fingerprints,
)
from affix.engine.text.tokenizer import Tokenizer
from affix.utils.memo import Memo

SEAM_TOKENS = 4
"""Computed at an excerpt's start, where the text before it in the document shows most."""

_WHITESPACE = b" \t\n\r\v\f"
_WINDOW, _SPACING = 32, 64
_SHORTEST_SLICE = 4
_BATCH_CHARACTERS = 1 << 17
_CACHED_CHARACTERS = 32_000_000
_BLANKS_IN_A_ROW = 64
_ANSWER_TOKENS = 512

Ints = NDArray[np.int64]
Windows = Sequence[Shared]
"""A document's tokens in order, as one span or several."""


class Speller:
    """Gives the ink of one tokenizer's tokens and texts. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ink = cache(lambda token: tokenizer.token_bytes(token).translate(None, _WHITESPACE))
        self.documents: Memo[str, _Spelled] = Memo(_CACHED_CHARACTERS)
        self.inks: Memo[str, Symbols] = Memo(_CACHED_CHARACTERS)

    def of_tokens(self, tokens: Sequence[int]) -> tuple[bytes, Ints]:
        """With the offset at which each token starts, and one for the end."""
        pieces = [*map(self._ink, tokens)]
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        return b"".join(pieces), np.concatenate(([0], lengths.cumsum()))

    def of_text(self, text: str) -> bytes:
        if not unicodedata.is_normalized("NFC", text):  # The tokenizer may compose it.
            return self.of_tokens(self._tokenizer.encode(text))[0]
        return text.encode(errors="replace").translate(None, _WHITESPACE)


class DocumentIndex:
    """Holds references to its texts, and no copies. Safe to use from several threads."""

    def __init__(self) -> None:
        self.runs = RunIndex[str]()
        self.texts: dict[str, str] = {}
        """By span id."""
        self._unread: dict[str, str] = {}
        self._reading = threading.Lock()

    @property
    def behind(self) -> bool:
        return bool(self._unread)

    def add(self, id: str, text: str) -> None:
        self.texts[id] = self._unread[id] = text

    def remove(self, id: str) -> None:
        del self.texts[id]
        self._unread.pop(id, None)
        self.runs.remove(id)

    def catch_up(self, speller: Speller) -> None:
        """Indexes what has been added. Many short texts are far quicker together than apart."""
        with self._reading:
            while self._unread:
                inks, size = dict[str, bytes](), 0
                while size < _BATCH_CHARACTERS and (taken := self._take()):
                    inks[taken[0]] = speller.of_text(taken[1])
                    size += len(taken[1])
                starts = [*accumulate(map(len, inks.values()), initial=0)][:-1]
                for id in inks:
                    self.runs.remove(id)
                if inks:
                    ink = np.frombuffer(b"".join(inks.values()), np.uint8)
                    self.runs.add([*inks], fingerprints(ink, _WINDOW, _SPACING), starts)

    def _take(self) -> tuple[str, str] | None:
        try:
            return self._unread.popitem()
        except KeyError:
            return None


def with_excerpts(
    layout: Layout,
    index: DocumentIndex,
    speller: Speller,
    wanted: Callable[[str], object],
    windows_of: Callable[[str], Windows],
    most_spans: int,
    pool_tokens: int,
) -> Layout:
    """The same tokens at the same positions. The functions take a document's span id.

    An excerpt may have to be encoded with all of its window, so those that it takes fit the pool.
    """
    index.catch_up(speller)
    spans_left = most_spans - len(layout.shared)
    encodings = {span.encoding for span in layout.shared}
    room = pool_tokens - len(layout) - _ANSWER_TOKENS

    def ink_of(id: str) -> Symbols | None:
        if not ((text := index.texts.get(id)) and wanted(id)):
            return None
        return speller.inks.get(
            id, len(text), lambda: np.frombuffer(speller.of_text(text), np.uint8)
        )

    def slices(segment: Private) -> Iterator[Shared]:
        spelled, offsets = speller.of_tokens(segment.tokens)
        ink = np.frombuffer(spelled, np.uint8)

        def worth(_: str, run: CommonRun) -> int:
            first, last = offsets.searchsorted((run.start, run.end))
            return run.end - run.start if last - first >= MIN_RUN_TOKENS - 1 else 0

        for id, run in index.runs.runs(ink, fingerprints(ink, _WINDOW, _SPACING), ink_of, worth):
            if (text := index.texts.get(id)) and (windows := windows_of(id)):
                spell = partial(_Spelled, text, windows, speller)
                document = speller.documents.get(id, len(text), spell)
                yield from document.slices(windows, segment, offsets, run)

    def cut(segment: Segment) -> Iterator[Segment]:
        nonlocal room, spans_left
        done = 0
        if isinstance(segment, Private) and len(segment) >= MIN_RUN_TOKENS:
            for piece in slices(segment):
                size = 0 if piece.encoding in encodings else len(piece.encoding.tokens)
                if spans_left <= 0 or size > room:
                    continue
                encodings.add(piece.encoding)
                room, spans_left = room - size + len(piece), spans_left - 1
                if done < (start := piece.position - segment.position):
                    yield Private(segment.tokens[done:start], segment.position + done)
                yield piece
                done = start + len(piece)
        if not done:
            yield segment
        elif done < len(segment):
            yield Private(segment.tokens[done:], segment.position + done)

    prompt, suffix = (
        tuple(part for segment in segments for part in cut(segment))
        for segments in (layout.prompt, layout.suffix)
    )
    return replace(layout, prompt=prompt, suffix=suffix)


class _Spelled:
    """A document's tokens, with where each lies in its ink and in its text."""

    def __init__(self, text: str, windows: Windows, speller: Speller) -> None:
        tokens = [token for window in windows for token in window.tokens]
        offsets = speller.of_tokens(tokens)[1]
        self._tokens, self._ranks = np.array(tokens, np.int32), _ranks(offsets)
        data = np.frombuffer(text.encode(errors="replace"), np.uint8)
        inked = np.flatnonzero((data != 32) & ((data < 9) | (data > 13)))
        character = ((data & 0xC0) != 0x80).cumsum(dtype=np.int32) - 1
        self._starts = character[inked.take(offsets[:-1], mode="clip")]
        self._ends = character[inked.take(offsets[1:] - 1, mode="clip")] + 1

    def slices(
        self, windows: Windows, segment: Private, offsets: Ints, run: CommonRun
    ) -> Iterator[Shared]:
        """Of the segment's tokens within a run, those that the document has at the same place."""
        first = int(offsets.searchsorted(run.start, "right"))
        first -= bool(offsets[first - 1] == run.start)
        first += SEAM_TOKENS * bool(run.start + run.shift)
        last = int(offsets.searchsorted(run.end, "right")) - 1
        last = min(last, int(offsets.searchsorted(run.end)))
        ranks = _ranks(offsets[first : last + 1] + run.shift)
        theirs = self._ranks.searchsorted(ranks).clip(max=len(self._ranks) - 1)
        same = (self._ranks[theirs] == ranks) & (self._tokens[theirs] == segment.tokens[first:last])
        own, theirs = first + np.flatnonzero(same), theirs[same]
        if not len(own):
            return
        size = len(windows[0])
        apart = (np.diff(own) != 1) | (np.diff(theirs) != 1) | (theirs[1:] % size == 0)
        characters = int(self._starts[theirs[0]]), int(self._ends[theirs[-1]])
        for low, high in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(own)]):
            if high - low >= _SHORTEST_SLICE:
                number, start = divmod(int(theirs[low]), size)
                window = windows[number]
                start += window.start
                position = segment.position + int(own[low])
                yield replace(
                    window,
                    start=start,
                    end=start + high - low,
                    position=position,
                    excerpt=characters,
                )


def _ranks(offsets: Ints) -> Ints:
    """Orders tokens by their ink's offset. A blank one counts back from the next with ink."""
    starts = offsets[:-1]
    following = starts.searchsorted(starts, "right") - 1 - np.arange(len(starts))
    ranks: Ints = starts * _BLANKS_IN_A_ROW - np.minimum(following, _BLANKS_IN_A_ROW - 1)
    return ranks
