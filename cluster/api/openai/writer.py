"""The chat and completions routes' responses and chunks."""

import secrets
import time
from collections.abc import Sequence

from pydantic_core import to_json

from affix.cluster.api.conversation.reply import event
from affix.cluster.api.conversation.tally import Tally
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openai.choices import ChoiceWriter
from affix.cluster.api.openai.protocol import ChatBody, GenerationBody
from affix.cluster.api.openai.reports import Json, prompt_logprobs
from affix.cluster.api.service import Service
from affix.engine.requests.outputs import Output

_DONE = b"data: [DONE]\n\n"


class ChoicesWriter:
    def __init__(
        self, service: Service, tally: Tally, body: GenerationBody, choices: Sequence[ChoiceWriter]
    ) -> None:
        self.tally = tally
        self._service, self._body, self._choices = service, body, choices
        self._envelope = _envelope(body, service.options.model_name)
        self._opening: Json = {}
        """More fields for the response, or for a stream's first chunks."""
        if isinstance(body, ChatBody) and body.return_token_ids:
            self._opening["prompt_token_ids"] = tally.requests[0].layout.tokens

    async def whole(self, outputs: list[Output]) -> bytes:
        def render() -> bytes:
            choices = [each.whole(own) for each, own in zip(self._choices, outputs, strict=True)]
            answer = self._envelope | self._opening | {"choices": choices}
            if self._body.prompt_logprobs is not None:
                holders = [answer] if isinstance(self._body, ChatBody) else choices
                for holder, own in zip(holders, outputs, strict=False):
                    tokenizer = self._service.prompts.tokenizer
                    holder["prompt_logprobs"] = prompt_logprobs(
                        own.prompt_logprobs or (), tokenizer
                    )
            return to_json(answer | {"usage": self.tally.usage(), "affix": self._reuse()})

        rows = sum(len(each.logprobs) + len(each.prompt_logprobs or ()) for each in outputs)
        return await self._service.compute(rows, render)

    async def events(self, outputs: list[Output]) -> bytes:
        options, tally, chunks = self._body.stream_options, self.tally, []
        for output in outputs:
            if delta := self._choices[tally.index_of(output)].delta(output):
                chunk = self._envelope | self._opening | {"choices": [delta]}
                if options.include_usage:
                    chunk["usage"] = tally.usage() if options.continuous_usage_stats else None
                chunks.append(chunk)
        self._opening = {}
        if chunks and not tally.unfinished:
            if options.include_usage:
                chunks.append(self._envelope | {"choices": [], "usage": tally.usage()})
            chunks[-1]["affix"] = self._reuse()
        return b"".join(map(event, chunks))

    def ending(self, error: ApiError | None) -> bytes:
        return event(error.body) + _DONE if error else _DONE

    def _reuse(self) -> Json:
        return self.tally.reuse(self._body.return_prompt_pieces)


def _envelope(body: GenerationBody, model: str) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    identifier = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}
