"""A request's output as it grows: tokens, text, and when to stop."""

from typing import TYPE_CHECKING

from affix.engine.requests.outputs import Logprob, Output
from affix.engine.requests.request import Request, Sampling
from affix.engine.text.tokenizer import TextStream

if TYPE_CHECKING:
    from affix.engine.text.tokenizer import Tokenizer

# Enough of the prompt for a tokenizer to know whether the first token starts with a space.
CONTEXT_TOKENS = 4


def stop_tokens(sampling: Sampling, tokenizer: "Tokenizer") -> set[int]:
    return {*sampling.stop_token_ids, *(() if sampling.ignore_eos else tokenizer.stop_tokens)}


class Answer:
    def __init__(self, request: Request, tokenizer: "Tokenizer") -> None:
        sampling, prompt = request.sampling, request.layout.prompt
        self.tokens: list[int] = []
        self.max_tokens = sampling.max_tokens or 0
        self.finished = False
        self.pending = Output(request.id)
        """What the caller has yet to be given."""
        self._stop_tokens = stop_tokens(sampling, tokenizer)
        self._min_tokens = sampling.min_tokens
        self._text = TextStream(
            tokenizer,
            stop=sampling.stop,
            skip_special_tokens=sampling.skip_special_tokens,
            context=prompt[-1].tokens[-CONTEXT_TOKENS:] if prompt else (),
            drop_space=request.layout.drops_first_space,
            stop_after=sampling.stop_after,
            stop_after_opener=sampling.stop_after_opener,
        )
        # Text is a function of the tokens, so replaying them finds what was already sent.
        for token in request.resume.tokens:
            self.push(token)
        self.pending = Output(request.id, finish_reason=self.pending.finish_reason)

    def push(self, token: int, logprob: Logprob | None = None, *, last: bool = False) -> None:
        self.tokens.append(token)
        self.pending.tokens.append(token)
        if logprob:
            self.pending.logprobs.append(logprob)
        if token in self._stop_tokens:
            last = True
        else:
            self._text.may_stop = len(self.tokens) > self._min_tokens
            self.pending.text += self._text.push(token)
        if last or self._text.stopped or len(self.tokens) >= self.max_tokens:
            self.finish(stopped=last)

    def finish(self, *, stopped: bool = False) -> None:
        self.finished = True
        self.pending.text += self._text.finish()
        self.pending.stop_string = self._text.stop_string
        self.pending.finish_reason = "stop" if stopped or self._text.stopped else "length"

    def take(self) -> Output | None:
        output = self.pending
        if not (output.tokens or output.final):
            return None
        self.pending = Output(output.request_id)
        return output
