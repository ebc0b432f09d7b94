"""The parts of a response that tell how it was made: usage, reuse and log probabilities."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from affix.engine.requests.layout import Layout, Shared
from affix.engine.requests.outputs import DraftCounts, Logprob, ReuseReport
from affix.engine.text.tokenizer import Tokenizer

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def usage(
    reports: Sequence[ReuseReport], completion_tokens: int, predicted: DraftCounts | None
) -> Json:
    prompt_tokens = sum(report.prompt_tokens for report in reports)
    counts: Json = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in reports)},
    }
    if predicted:
        counts["completion_tokens_details"] = {
            "accepted_prediction_tokens": predicted.accepted,
            "rejected_prediction_tokens": predicted.rejected,
        }
    return counts


def reuse(reports: Sequence[ReuseReport], replica: str, labels: Mapping[str, Json]) -> Json:
    return {
        "replica": replica,
        "recomputed_tokens": sum(len(report.recomputed) for report in reports),
        "spans": [
            {"id": span.id, "tokens": span.tokens, "source": span.source} | labels.get(span.id, {})
            for report in reports
            for span in report.spans
        ],
    }


def prompt_pieces(layout: Layout, report: ReuseReport, tokenizer: Tokenizer) -> list[Json]:
    """The prompt's text, in runs of tokens whose KV came the same way."""
    decoder = _Utf8Decoder("replace")
    pieces = []
    for (kind, span), run in groupby(_origins(layout, report), key=lambda pair: pair[0]):
        data = [tokenizer.token_bytes(token) for _, token in run]
        text = decoder.decode(b"".join(data))
        pieces.append({"text": text, "kind": kind, "tokens": len(data), "span": span})
    return pieces


def _origins(layout: Layout, report: ReuseReport) -> Iterator[tuple[tuple[str, str | None], int]]:
    anchors = set(report.recomputed)
    found = {span.id for span in report.spans if span.source != "computed"}
    index = private = 0
    for segment in layout.segments:
        for token in segment.tokens:
            if isinstance(segment, Shared):
                kind = "cached" if segment.span_id in found else "computed"
                yield ("anchor" if index in anchors else kind, segment.span_id), token
            else:
                yield ("cached" if private < report.prefix_tokens else "computed", None), token
                private += 1
            index += 1


def chat_logprobs(logprobs: Sequence[Logprob], tokenizer: Tokenizer) -> Json:
    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": _spelling(data), "logprob": _finite(logprob), "bytes": list(data)}

    content = [
        entry(chosen.token, chosen.logprob) | {"top_logprobs": [entry(*top) for top in chosen.top]}
        for chosen in logprobs
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(logprobs: Sequence[Logprob], tokenizer: Tokenizer) -> list[Json | None]:
    """As vLLM gives them, but that a token beyond the likeliest has no rank."""

    def entry(token: int, logprob: float, rank: int | None) -> tuple[str, Json]:
        text = _spelling(tokenizer.token_bytes(token))
        return str(token), {"logprob": _finite(logprob), "rank": rank, "decoded_token": text}

    def row(own: Logprob) -> Json:
        ranked = (entry(*top, rank) for rank, top in enumerate(own.top, 1))
        return dict([entry(own.token, own.logprob, None), *ranked])

    return [None, *map(row, logprobs)]


class CompletionLogprobs:
    """One choice's log probabilities in the completions route's form, with running offsets."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = _Utf8Decoder("replace")
        self._offset = 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add_prompt(self, text: str, first_token: int, logprobs: Sequence[Logprob]) -> None:
        """Nothing predicts the first token, so its entries are null."""
        for chosen in (None, *logprobs):
            piece = self._add(chosen.token if chosen else first_token, chosen)
            # A start token or a dummy space is among the tokens, but not in the text.
            for written in (piece, piece.removeprefix(" ")):
                if text.startswith(written, self._offset):
                    self._offset += len(written)
                    break
        self._offset = len(text)

    def add(self, logprobs: Sequence[Logprob]) -> None:
        for chosen in logprobs:
            piece = self._add(chosen.token, chosen)
            self._offset += len(piece)

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(columns)}

    def _add(self, token: int, chosen: Logprob | None) -> str:
        data = self._tokenizer.token_bytes(token)
        if chosen is None:
            self._rows.append((_spelling(data), None, None, self._offset))
        else:
            top: dict[str, float] = {}
            for other, logprob in (*chosen.top, (token, chosen.logprob)):
                top.setdefault(_spelling(self._tokenizer.token_bytes(other)), _finite(logprob))
            self._rows.append((_spelling(data), _finite(chosen.logprob), top, self._offset))
        return self._decoder.decode(data)


def _spelling(data: bytes) -> str:
    """Part of a character is spelled as OpenAI does, which keeps such tokens apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
