"""What a reply's outputs add up to, for its usage, the metrics and the log."""

import time

from affix.cluster.api.access.gate import Exchange
from affix.cluster.api.openai import reports
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.openai.requests import Prepared
from affix.cluster.api.service import Service
from affix.engine.requests.outputs import DraftCounts, Output, ReuseReport


class Tally:
    def __init__(
        self, service: Service, exchange: Exchange, prepared: Prepared, n: int = 1
    ) -> None:
        """`n` is the number of choices for each prompt."""
        self.requests, self._labels = prepared
        self.unfinished = len(self.requests)
        self.generated = 0
        self._service, self._exchange, self._n = service, exchange, n
        self._indices = {request.id: index for index, request in enumerate(self.requests)}
        self._reports: dict[int, ReuseReport] = {}
        self._last_token: dict[int, float] = {}
        self._predicted = DraftCounts()
        self._replica = ""

    def index_of(self, output: Output) -> int:
        return self._indices[output.request_id]

    @property
    def prompt_tokens(self) -> int:
        return sum(report.prompt_tokens for report in self._prompt_reports().values())

    @property
    def cached_tokens(self) -> int:
        return sum(report.cached_tokens for report in self._prompt_reports().values())

    def observe(self, output: Output) -> None:
        index = self._indices[output.request_id]
        metrics, now = self._service.metrics, time.perf_counter()
        self._replica = output.replica
        self._predicted += output.predicted
        if output.timing and not self._exchange.first_output:
            self._exchange.first_output = now, output.timing
        if output.report:
            self._reports.setdefault(index, output.report)
        if count := len(output.tokens):
            self.generated += count
            if index in self._last_token:
                # Tokens that arrive together, as a diffusion block's do, share the wait.
                for _ in range(count):
                    metrics.inter_token.observe((now - self._last_token[index]) / count)
            else:
                waited = now - self._exchange.started
                metrics.first_token.observe(waited)
                for _ in range(count - 1):  # Those that came with the first had no wait.
                    metrics.inter_token.observe(0)
                self._exchange.facts.setdefault("first_token_ms", round(waited * 1000, 1))
            self._last_token[index] = now
        if output.finish_reason:
            self.unfinished -= 1
            metrics.end_to_end.observe(now - self._exchange.started)
            metrics.count_finish(output.finish_reason)

    def usage(self) -> Json:
        """As the chat and completions routes give it."""
        predicted = self._predicted if self.requests[0].sampling.prediction else None
        return reports.usage(list(self._prompt_reports().values()), self.generated, predicted)

    def reuse(self, with_pieces: bool = False) -> Json:
        by_prompt = self._prompt_reports()
        reuse = reports.reuse(list(by_prompt.values()), self._replica, self._labels)
        if with_pieces:
            layout, tokenizer = self.requests[0].layout, self._service.prompts.tokenizer
            reuse["prompt_pieces"] = reports.prompt_pieces(layout, by_prompt[0], tokenizer)
        return reuse

    def log(self) -> None:
        if self._reports:
            self._exchange.facts |= {
                "replica": self._replica,
                "prompt_tokens": self.prompt_tokens,
                "cached_tokens": self.cached_tokens,
                "completion_tokens": self.generated,
            }

    def _prompt_reports(self) -> dict[int, ReuseReport]:
        """Each prompt's coldest choice, since the others may just have found what it computed."""
        coldest: dict[int, ReuseReport] = {}
        for index, report in sorted(self._reports.items()):
            first = index - index % self._n
            if first not in coldest or report.cached_tokens < coldest[first].cached_tokens:
                coldest[first] = report
        return coldest
