"""What a caller has been given so far, so that another replica can go on from there."""

from collections.abc import Sequence
from dataclasses import replace

from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Request, Resume


class Transcript:
    def __init__(self, requests: Sequence[Request]) -> None:
        self._unfinished = {request.id: request for request in requests}
        self._tokens = {request.id: list(request.resume.tokens) for request in requests}
        self._anchors: dict[str, tuple[int, ...]] = {}

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def record(self, outputs: list[Output]) -> list[Output]:
        """Returns the outputs as the caller should see them: one a request, with no seam."""
        merged: dict[str, Output] = {}
        for output in outputs:
            id = output.request_id
            if id in self._anchors:
                output.report = output.prompt_logprobs = None
            elif output.report:
                self._anchors[id] = output.report.anchors
            self._tokens[id] += output.tokens
            if output.finish_reason:
                del self._unfinished[id]
            if id in merged:
                merged[id].extend(output)
            else:
                merged[id] = output
        return list(merged.values())

    def remaining(self) -> list[Request]:
        return [self._resumed(request) for request in self._unfinished.values()]

    def _resumed(self, request: Request) -> Request:
        if request.id not in self._anchors:
            return request
        return replace(
            request,
            resume=Resume(tuple(self._tokens[request.id]), self._anchors[request.id]),
            sampling=replace(request.sampling, prompt_logprobs=None),
        )
