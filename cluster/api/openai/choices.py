"""One choice as OpenAI writes it, for each route: whole, or a stream's next delta."""

import secrets
from collections.abc import Sequence
from typing import Protocol

from affix.cluster.api.conversation.events import AnswerReader, Thought
from affix.cluster.api.openai.reports import CompletionLogprobs, Json, chat_logprobs
from affix.cluster.api.tools.parser import CallDelta
from affix.engine.requests.outputs import Output
from affix.engine.text.tokenizer import Tokenizer


class ChoiceWriter(Protocol):
    def whole(self, output: Output) -> Json: ...

    def delta(self, output: Output) -> Json | None:
        """None if the output holds nothing that a client would see."""


class ChatChoiceWriter:
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        *,
        logprobs: bool,
        token_ids: bool,
        reader: AnswerReader,
    ) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._logprobs = logprobs
        self._token_ids = token_ids
        self._reader = reader
        self._begun = False

    def whole(self, output: Output) -> Json:
        reasoning, text, calls = self._split(output)
        message: Json = {"role": "assistant", "content": text, "refusal": None, **reasoning}
        if calls:
            unnumbered = [{k: v for k, v in call.items() if k != "index"} for call in calls]
            message |= {"content": text or None, "tool_calls": unnumbered}
        return {"index": self._index, "message": message} | self._details(output)

    def delta(self, output: Output) -> Json | None:
        reasoning, text, calls = self._split(output)
        delta = ({} if self._begun else {"role": "assistant", "content": ""}) | reasoning
        self._begun = True
        if text:
            delta["content"] = text
        if calls:
            delta["tool_calls"] = calls
        if not (delta or output.finish_reason or self._logprobs or self._token_ids):
            return None
        return {"index": self._index, "delta": delta} | self._details(output)

    def _details(self, output: Output) -> Json:
        logprobs = chat_logprobs(output.logprobs, self._tokenizer) if self._logprobs else None
        called = self._reader.called and output.finish_reason == "stop"
        reason = "tool_calls" if called else output.finish_reason
        ids = {"token_ids": output.tokens} if self._token_ids else {}
        return {"logprobs": logprobs, "finish_reason": reason} | ids

    def _split(self, output: Output) -> tuple[Json, str, list[Json]]:
        """The output's reasoning, under both names that clients know, its content and its calls."""
        thought = content = ""
        calls: dict[int, Json] = {}
        for event in self._reader.read(output):
            if isinstance(event, Thought):
                thought += event.text
            elif isinstance(event, str):
                content += event
            elif event.index in calls:
                calls[event.index]["function"]["arguments"] += event.arguments
            else:
                calls[event.index] = _call(event)
        reasoning = {"reasoning": thought, "reasoning_content": thought} if thought else {}
        return reasoning, content, list(calls.values())


def _call(delta: CallDelta) -> Json:
    if delta.name is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    return {
        "index": delta.index,
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": delta.name, "arguments": delta.arguments},
    }


class CompletionChoiceWriter:
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        logprobs: bool,
        token_ids: bool,
        echo: str | None,
    ) -> None:
        self._index = index
        self._prompt = prompt
        self._logprobs = CompletionLogprobs(tokenizer) if logprobs else None
        self._token_ids = token_ids
        self._echo = echo
        self._begun = False

    def whole(self, output: Output) -> Json:
        choice: Json = {"index": self._index, "text": output.text, "logprobs": None}
        if not self._begun:
            self._begin(choice, output)
        if self._logprobs:
            self._logprobs.add(output.logprobs)
            choice["logprobs"] = self._logprobs.take()
        if self._token_ids:
            choice["token_ids"] = output.tokens
        return choice | {"finish_reason": output.finish_reason}

    def delta(self, output: Output) -> Json | None:
        news = output.text or output.finish_reason or self._logprobs or self._token_ids
        return self.whole(output) if news or not self._begun else None

    def _begin(self, choice: Json, output: Output) -> None:
        self._begun = True
        if self._token_ids:
            choice["prompt_token_ids"] = self._prompt
        if self._echo is not None:
            choice["text"] = self._echo + output.text
            if self._logprobs:
                self._logprobs.add_prompt(self._echo, self._prompt[0], output.prompt_logprobs or ())
