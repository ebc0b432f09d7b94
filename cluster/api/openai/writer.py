"""An answer as the chat and completions routes word it: whole, or in a stream's chunks."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence

from pydantic_core import to_json

from affix.cluster.api.bodies import Json
from affix.cluster.api.errors import ApiError
from affix.cluster.api.generation.conversation import reasoning_fields
from affix.cluster.api.generation.output_parser import ReasoningDelta
from affix.cluster.api.generation.preprocessor import Generation
from affix.cluster.api.generation.reply import Writer, event
from affix.cluster.api.middleware import RequestContext
from affix.cluster.api.openai.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from affix.cluster.api.service import Service
from affix.engine.requests.outputs import Output

_DONE = b"data: [DONE]\n\n"


class _ChoicesWriter(Writer):
    def __init__(
        self, service: Service, context: RequestContext, generation: Generation, id: str, kind: str
    ) -> None:
        super().__init__(service, context, generation)
        self._options = generation.options
        self._envelope: Json = {
            "id": f"{id}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": generation.options.model or service.options.model_name,
        }
        self._opening: Json = {}
        """More fields for the response, or for a stream's first chunks."""
        self._begun: set[int] = set()

    @abstractmethod
    def _choice(self, index: int, output: Output, first: bool) -> tuple[Json, bool]:
        """Its own fields, and whether they hold any news."""

    async def whole(self, outputs: list[Output]) -> bytes:
        def render() -> bytes:
            choices = [self._written(output) for output in outputs]
            totals = {"choices": choices, "usage": self._counts(), "affix": self.usage.reuse()}
            return to_json(self._envelope | self._opening | totals)

        rows = sum(len(each.logprobs) + len(each.prompt_logprobs or ()) for each in outputs)
        return await self._service.compute(rows, render)

    async def events(self, outputs: list[Output]) -> bytes:
        options, chunks = self._options.stream_options, []
        for choice in filter(None, map(self._written, outputs)):
            chunks.append(chunk := self._envelope | self._opening | {"choices": [choice]})
            if options.include_usage:
                chunk["usage"] = self._counts() if options.continuous_usage_stats else None
        self._opening = {}
        if chunks and not self.usage.unfinished:
            if options.include_usage:
                chunks.append(self._envelope | {"choices": [], "usage": self._counts()})
            chunks[-1]["affix"] = self.usage.reuse()
        return b"".join(map(event, chunks))

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def ending(self, error: ApiError | None) -> bytes:
        return event(error.body) + _DONE if error else _DONE

    def _written(self, output: Output) -> Json | None:
        """None if the output holds nothing that a client would see."""
        index = self.usage.index_of(output)
        own, news = self._choice(index, output, first := index not in self._begun)
        self._begun.add(index)
        choice = {"index": index, "logprobs": None, "finish_reason": output.finish_reason} | own
        if self._options.return_token_ids:
            return choice | {"token_ids": output.tokens}
        return choice if news or first or output.finish_reason or choice["logprobs"] else None

    def _scored_prompt(self, output: Output) -> Json:
        if self._options.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": prompt_logprobs(output.prompt_logprobs or (), self._tokenizer)}

    def _counts(self) -> Json:
        usage = self.usage
        counts: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt_tokens + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if self._generation.requests[0].sampling.prediction:
            counts["completion_tokens_details"] = {
                "accepted_prediction_tokens": usage.predicted.accepted,
                "rejected_prediction_tokens": usage.predicted.rejected,
            }
        return counts


class ChatWriter(_ChoicesWriter):
    def __init__(self, service: Service, context: RequestContext, generation: Generation) -> None:
        kind = "chat.completion.chunk" if generation.options.stream else "chat.completion"
        super().__init__(service, context, generation, "chatcmpl", kind)
        if self._options.return_token_ids:
            self._opening["prompt_token_ids"] = generation.requests[0].layout.tokens

    def _choice(self, index: int, output: Output, first: bool) -> tuple[Json, bool]:
        parser, streams = self._generation.parsers[index], self._options.stream
        thought = content = ""
        calls: dict[int, Json] = {}
        for delta in parser.read(output):
            if isinstance(delta, ReasoningDelta):
                thought += delta.text
            elif isinstance(delta, str):
                content += delta
            else:
                number = {"index": delta.index} if streams else {}
                call = calls.setdefault(delta.index, number | {"function": {"arguments": ""}})
                call["function"]["arguments"] += delta.arguments
                if delta.name is not None:
                    call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                    call["function"]["name"] = delta.name
        said = reasoning_fields(thought) | ({"tool_calls": [*calls.values()]} if calls else {})
        if streams:
            said |= {"role": "assistant", "content": content} if first else {}
            choice: Json = {"delta": said | {"content": content} if content else said}
        else:
            shown = content or (None if calls else "")
            choice = {"message": {"role": "assistant", "content": shown, "refusal": None} | said}
            self._opening |= self._scored_prompt(output) if index == 0 else {}
        if parser.called and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if self._generation.requests[0].sampling.logprobs is not None:
            choice["logprobs"] = chat_logprobs(output.logprobs, self._tokenizer)
        return choice, bool(content or said)


class CompletionWriter(_ChoicesWriter):
    def __init__(
        self,
        service: Service,
        context: RequestContext,
        generation: Generation,
        echoes: Sequence[str | None] | None,
    ) -> None:
        """`echoes` has each prompt's text, or None where that is what its tokens spell."""
        super().__init__(service, context, generation, "cmpl", "text_completion")
        self._echoes = echoes
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def _choice(self, index: int, output: Output, first: bool) -> tuple[Json, bool]:
        request, choice = self._generation.requests[index], self._scored_prompt(output)
        text = output.text
        if first and request.sampling.logprobs is not None:
            self._logprobs[index] = CompletionLogprobs(self._tokenizer)
        logprobs = self._logprobs.get(index)
        if first and (self._echoes or self._options.return_token_ids):
            tokens = [token for segment in request.layout.prompt for token in segment.tokens]
            if self._options.return_token_ids:
                choice["prompt_token_ids"] = tokens
            if self._echoes:
                echo = self._echoes[index // self._options.n]
                echo = self._tokenizer.decode(tokens) if echo is None else echo
                text = echo + text
                if logprobs:
                    logprobs.add_prompt(echo, tokens[0], output.prompt_logprobs or ())
        if logprobs:
            logprobs.add(output.logprobs)
            choice["logprobs"] = logprobs.take()
        return choice | {"text": text}, bool(text)
