"""Coding agents' conversations, as WEKA's kv-cache-tester publishes them: an object each."""

import statistics
from collections.abc import Iterator
from itertools import chain, count
from random import Random
from typing import NamedTuple

from affix.policies.simulator.readers import cells
from affix.policies.simulator.readers.blocks import BlockPrompt, PrefixTree, block_size
from affix.policies.simulator.readers.interface import TIME_UNITS, Reading, TraceReader
from affix.policies.simulator.trace import Trace, TraceRequest
from affix.utils.records import Record

_USUAL_BLOCK_TOKENS = 64
_DEEPEST = 32
# Published times are rounded, some to whole seconds.
_ROUNDING = 1.0


class _TimedPrompt(NamedTuple):
    times: tuple[float, ...]
    """Those of the sub-agents that it is in, outermost first, and then its own."""
    prompt: BlockPrompt


class ConversationReader(TraceReader):
    description = "agents' conversations"

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        reading.refuse_key_column("conversations")
        self._conversations: list[list[TraceRequest]] = []
        self._block_tokens = 0
        self._keys = count()
        self._global_tree: PrefixTree | None = None
        self._delegated = 0

    def add(self, row: Record) -> None:
        turns = list(_turns(row, "requests", ()))
        if not turns:
            return
        self._check_block_size(row, turns)
        tree = PrefixTree(self._block_tokens, lambda _: next(self._keys))
        if row.get("hash_id_scope") == "global":
            tree = self._global_tree = self._global_tree or tree
        per_second = TIME_UNITS[self.reading.time_unit or "s"]
        # Some releases time a sub-agent's requests from its start, some from the conversation's.
        nested = [turn.times for turn in turns if len(turn.times) > 1]
        relative = any(times[-1] < times[-2] - _ROUNDING for times in nested)
        self._delegated += len(nested)
        self._conversations.append(
            [
                tree.request((sum(times) if relative else times[-1]) / per_second, *prompt)
                for times, prompt in turns
            ]
        )

    def finish(self) -> Trace:
        conversations, reading = self._conversations, self.reading
        reading.note(f"t in {reading.time_unit or 'seconds'}")
        if self._delegated:
            reading.note(f"{self._delegated:,} of the requests are sub-agents'")
        calls = self._interleaved() if len(conversations) > 1 else chain(*conversations)
        return Trace(sorted(calls, key=_time), self._block_tokens)

    def _interleaved(self) -> list[TraceRequest]:
        conversations, seed = self._conversations, self.reading.seed
        starts = [min(map(_time, calls)) for calls in conversations]
        ends = [max(map(_time, calls)) for calls in conversations]
        window = statistics.median(end - start for start, end in zip(starts, ends, strict=True))
        self.reading.note(
            f"{len(conversations):,} conversations, which start at random within their median "
            f"length of {window:,.0f} s (--seed {seed})"
        )
        random = Random(seed)
        shifts = [random.uniform(0, window) - start for start in starts]
        return [
            call._replace(time=_time(call) + shift)
            for calls, shift in zip(conversations, shifts, strict=True)
            for call in calls
        ]

    def _check_block_size(self, row: Record, turns: list[_TimedPrompt]) -> None:
        stated = cells.optional_count(row, "block_size", least=1)
        if self._block_tokens:
            if stated not in (None, self._block_tokens) and not self.reading.block_tokens_given:
                raise ValueError(
                    f"its block_size is {stated}, and the conversations before it have "
                    f"{self._block_tokens}: replay them apart"
                )
        elif stated and not self.reading.block_tokens_given:
            self._block_tokens = stated
            self.reading.note(f"blocks of {stated:,} tokens (its block_size)")
        else:
            prompts = [turn.prompt for turn in turns]
            self._block_tokens = block_size(prompts, _USUAL_BLOCK_TOKENS, self.reading)


def _turns(holder: Record, place: str, times: tuple[float, ...]) -> Iterator[_TimedPrompt]:
    requests = holder.get("requests")
    if not isinstance(requests, list):
        raise ValueError(f"a conversation or a sub-agent needs a list under {place}")
    if len(times) > _DEEPEST:
        raise ValueError(f"sub-agents are nested over {_DEEPEST} deep")
    for index, request in enumerate(requests):
        try:
            time, prompt = _request(request)
        except ValueError as error:
            raise ValueError(f"{place}[{index}]: {error}") from None
        if prompt:
            yield _TimedPrompt((*times, time), prompt)
        else:
            yield from _turns(request, f"{place}[{index}].requests", (*times, time))


def _request(request: object) -> tuple[float, BlockPrompt | None]:
    """A sub-agent has no prompt of its own."""
    if not isinstance(request, dict):
        raise ValueError(f"expected an object, not {request!r:.40}")
    if (time := cells.number(request, "t")) is None:
        raise ValueError("t is missing")
    if "requests" in request or request.get("type") == "subagent":
        return time, None
    ids, tokens = cells.identifiers(request, "hash_ids"), cells.optional_count(request, "in")
    return time, BlockPrompt(ids, tokens, cells.count(request, "out", 0))


def _time(call: TraceRequest) -> float:
    return call.time or 0.0
