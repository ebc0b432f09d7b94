"""Finds parts of documents among a prompt's tokens, and reads them as slices of those documents.

Texts are compared by their ink: their bytes without whitespace. So a chunk is found however it was
wrapped or indented, and only the tokens that differ from the document's are left to compute.
"""

import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from affix.engine.requests.layout import Layout, Private, Segment, Shared
from affix.engine.requests.run_index import (
    MIN_RUN_TOKENS,
    CommonRun,
    RunIndex,
    Symbols,
    common_length,
    fingerprints,
)
from affix.engine.text.tokenizer import Tokenizer
from affix.utils.memo import Memo

# An excerpt's start leans most on the text before it, so it is computed: one token in 24, up to 16.
# On SmolLM2-135M, 16 nearly halve the KL. With none, it is that of chunks that are encoded apart.
_SEAM_SHARE, _SEAM_TOKENS = 24, 16
_WHITESPACE = b" \t\n\r\v\f"
_WINDOW, _SPACING = 32, 64
_SHORTEST_SLICE = 4
_BATCH_CHARACTERS = 1 << 17
_CACHED_CHARACTERS = 32_000_000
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
            return self.of_tokens(self._tokenizer.encode_in_pieces(text))[0]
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
        if not (text := index.texts.get(id)):
            return None
        return speller.inks.get(
            id, len(text), lambda: np.frombuffer(speller.of_text(text), np.uint8)
        )

    def slices(segment: Private) -> Iterator[Shared]:
        spelled, offsets = speller.of_tokens(segment.tokens)
        ink = np.frombuffer(spelled, np.uint8)

        tokens = np.array(segment.tokens, np.uint32)

        def worth(id: str, run: CommonRun) -> int:
            if (length := run.end - run.start) < MIN_RUN_TOKENS:
                return 0
            first, last = offsets.searchsorted((run.start, run.end)).tolist()
            return length if last - first >= MIN_RUN_TOKENS - 1 and wanted(id) else 0

        for id, run in index.runs.runs(ink, fingerprints(ink, _WINDOW, _SPACING), ink_of, worth):
            if (text := index.texts.get(id)) and (windows := windows_of(id)):
                spell = partial(_Spelled, text, windows, speller)
                document = speller.documents.get(id, len(text), spell)
                yield from document.slices(windows, tokens, offsets, run, segment.position)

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
        self._tokens, self._offsets = np.array(tokens, np.uint32), offsets[:-1]
        data = np.frombuffer(text.encode(errors="replace"), np.uint8)
        inked = np.flatnonzero((data != 32) & ((data < 9) | (data > 13)))
        character = ((data & 0xC0) != 0x80).cumsum(dtype=np.int32) - 1
        self._starts = character[inked.take(offsets[:-1], mode="clip")]
        self._ends = character[inked.take(offsets[1:] - 1, mode="clip")] + 1

    def slices(
        self, windows: Windows, tokens: Symbols, offsets: Ints, run: CommonRun, position: int
    ) -> Iterator[Shared]:
        """Of a prompt's tokens within a run, those that the document has at the same place."""
        own, last = offsets.searchsorted((run.start, run.end + 1)).tolist()
        last = min(last - 1, int(offsets.searchsorted(run.end)))
        own += min(_SEAM_TOKENS, (last - own) // _SEAM_SHARE) if run.start + run.shift else 0
        size, found = len(windows[0]), list[tuple[int, int, int]]()
        while own < last:
            # Blank tokens share an offset with the next one that has ink, which is the last.
            theirs = int(self._offsets.searchsorted(offsets[own] + run.shift, "right")) - 1
            rest_of_window = self._tokens[theirs : theirs - theirs % size + size]
            length = common_length(tokens[own:last], rest_of_window)
            if length >= _SHORTEST_SLICE:
                found.append((own, theirs, length))
            own += length or 1
        if found:
            characters = int(self._starts[found[0][1]]), int(self._ends[sum(found[-1][1:]) - 1])
        for own, theirs, length in found:
            window = windows[theirs // size]
            start = window.start + theirs % size
            end, id = start + length, window.span_id
            yield Shared(window.encoding, start, end, position + own, id, excerpt=characters)
