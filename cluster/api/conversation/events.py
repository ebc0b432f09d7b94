"""From a choice's text to what it says: reasoning, content and calls."""

from dataclasses import dataclass
from typing import Literal

from affix.cluster.api.conversation.reasoning import ReasoningSplitter, Thinking
from affix.cluster.api.tools.parser import CallDelta, CallParser
from affix.engine.requests.outputs import Output

ReasoningUse = Literal["apart", "in content", "dropped"]


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


Event = Thought | str | CallDelta


class AnswerReader:
    """Reads one choice. Whatever becomes of its reasoning, no call is looked for there."""

    def __init__(
        self,
        thinking: Thinking | None,
        use: ReasoningUse,
        calls: CallParser | None,
        most_calls: int | None,
    ) -> None:
        self.thinking = thinking
        self.reasoned = False
        self._splitter = thinking and ReasoningSplitter(thinking, verbatim=use == "in content")
        self._use, self._calls, self._most_calls = use, calls, most_calls

    @property
    def called(self) -> bool:
        return bool(self._calls and self._calls.calls)

    def read(self, output: Output) -> list[Event]:
        text, last = output.text, output.finish_reason is not None
        events: list[Event] = []
        if self._splitter:
            thought, text = self._splitter.feed(text, last)
            self.reasoned |= bool(thought)
            if thought and self._use != "dropped":
                events.append(Thought(thought) if self._use == "apart" else thought)
        if self._calls is None:
            return [*events, text] if text else events
        return [*events, *filter(self._wanted, self._calls.feed(text, last))]

    def _wanted(self, event: str | CallDelta) -> bool:
        return isinstance(event, str) or self._most_calls is None or event.index < self._most_calls
