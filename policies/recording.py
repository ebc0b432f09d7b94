"""Writes a server's requests as a trace for the simulator: ids, sizes and times, and no text."""

import hashlib
import json
import logging
import secrets
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)

TRACE_FORMAT = "affix-trace"
TRACE_VERSION = 1


class RecordedSpan(NamedTuple):
    key: bytes
    stored_tokens: int
    tokens: int
    """How many of them the request reads, and needn't compute when they are cached."""
    union: str | None = None
    lead_in: tuple[bytes, int] | None = None
    """The key and the tokens of what it is encoded behind."""


class TraceWriter:
    """Appends a header line, then a line for each finished request.

    Ids are hashed with a secret that is never stored, so a trace can't confirm a guess at a text.
    A write that fails ends the recording, not the request.
    """

    def __init__(self, path: Path, *, page_size: int, pages: int, kv_bytes_per_token: int) -> None:
        self._replicas: dict[str, int] = {}
        self._secret = secrets.token_bytes(16)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        if self._file.tell():
            self._file.write(b"\n")  # The last run may have died in mid-line.
        self._write(
            format=TRACE_FORMAT,
            version=TRACE_VERSION,
            page_size=page_size,
            pages=pages,
            kv_bytes_per_token=kv_bytes_per_token,
        )

    def record(
        self,
        *,
        arrived: float,
        admitted: float,
        first_token: float,
        finished: float,
        spans: Sequence[RecordedSpan] = (),
        prefix: Sequence[bytes] = (),
        generated: Sequence[bytes] = (),
        prompt_tokens: int = 0,
        output_tokens: int = 0,
        query: bool = True,
        replica: str | None = None,
    ) -> None:
        """Times are Unix times. `generated` names the pages filled beyond the reusable `prefix`.

        A warm-up, or a request with `cache: false`, takes room but is no `query` of the cache.
        """
        # A clock can be set back, and a request can end on another node's.
        _, admitted, first_token, finished = accumulate(
            (arrived, admitted, first_token, finished), max
        )
        self._write(
            timestamp=_milliseconds(arrived),
            admitted=_milliseconds(admitted - arrived),
            first_token=_milliseconds(first_token - arrived),
            duration=_milliseconds(finished - arrived),
            input_length=prompt_tokens,
            output_length=output_tokens,
            query=query,
            replica=None if replica is None else self._number(replica),
            spans=[self._span(span) for span in spans],
            prefix=[self._id(key) for key in prefix],
            generated=[self._id(key) for key in generated],
        )

    def close(self) -> None:
        self._file.close()

    def _span(self, span: RecordedSpan) -> dict[str, object]:
        row = {"id": self._id(span.key), "stored": span.stored_tokens, "tokens": span.tokens}
        if span.union:
            row["group"] = self._id(span.union.encode())
        if span.lead_in:
            key, tokens = span.lead_in
            row |= {"lead_in": self._id(key), "lead_in_tokens": tokens}
        return row

    def _number(self, replica: str) -> int:
        return self._replicas.setdefault(replica, len(self._replicas))

    def _id(self, key: bytes) -> str:
        return hashlib.blake2b(key, digest_size=8, key=self._secret).hexdigest()

    def _write(self, **row: object) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            logger.error("stopped recording the trace %s: %s", self._file.name, error)
            self._file.close()


def _milliseconds(seconds: float) -> float:
    """Fine enough to keep the order of requests that one step admits."""
    return round(seconds * 1000, 3)
