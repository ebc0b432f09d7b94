"""Log probabilities, as the chat and completions routes give them."""

import codecs
from collections.abc import Sequence

from affix.cluster.api.bodies import Json
from affix.engine.requests.outputs import Logprob
from affix.engine.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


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
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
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
