"""What a caller has been given so far, so that another replica can go on from there."""

from collections.abc import Sequence
from dataclasses import replace

from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Resume


class Transcript:
    def __init__(self, requests: Sequence[PreparedRequest]) -> None:
        self._unfinished = {request.id: request for request in requests}
        self._tokens = {request.id: list(request.resume.tokens) for request in requests}
        self._anchors: dict[str, tuple[int, ...]] = {}

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def record(self, outputs: list[Output]) -> list[Output]:
        """Returns the outputs as the caller should see them, with no seam."""
        for output in outputs:
            id = output.request_id
            if id in self._anchors:
                output.report = output.prompt_logprobs = None
            elif output.report:
                self._anchors[id] = output.report.anchors
            self._tokens[id] += output.tokens
            if output.finish_reason:
                del self._unfinished[id]
        return outputs

    def remaining(self) -> list[PreparedRequest]:
        return [self._resumed(request) for request in self._unfinished.values()]

    def _resumed(self, request: PreparedRequest) -> PreparedRequest:
        if request.id not in self._anchors:
            return request
        resume = Resume(tuple(self._tokens[request.id]), self._anchors[request.id])
        return replace(request, resume=resume)
