"""Gets the embeddings of images whose KV has to be computed, on a thread beside the steps."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from affix.engine.decoding.sequence import SequenceState
from affix.engine.execution.plan import Floats
from affix.utils.memo import Memo

EMBEDDING_CACHE_BYTES = 512 * 2**20

_Key = tuple[str, str, bytes]
"""A tenant, a salt and an image's identity."""


class ImageEncoder:
    def __init__(self, encode: Callable[[bytes], Floats], wake: Callable[[], None]) -> None:
        self._encode = encode
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "affix-vision")
        self._cache: Memo[_Key, Floats] = Memo(EMBEDDING_CACHE_BYTES)
        self._jobs: dict[_Key, Future[Floats]] = {}

    def supply(self, running: Iterable[SequenceState]) -> dict[SequenceState, Exception]:
        """Hands their passes what is ready, and starts on what isn't. Returns those that failed.

        A sequence has one image in the queue at a time, so that many don't hold up another's one.
        """
        done = {key: job for key, job in self._jobs.items() if job.done()}
        wanted: set[_Key] = set()
        failed: dict[SequenceState, Exception] = {}
        for sequence in running:
            reuse, waits = sequence.request.reuse, False
            for ready in sequence.awaited_passes:
                for image in ready.missing_images():
                    key = reuse.tenant, reuse.salt, image.identity
                    try:
                        found = done[key].result() if key in done else self._cache.find(key)
                    except Exception as error:
                        failed[sequence] = error
                        continue
                    if found is not None:
                        ready.context.features[image.identity] = found
                    elif not waits:
                        waits = True
                        wanted.add(key)
                        if key not in self._jobs:
                            job = self._jobs[key] = self._thread.submit(self._job, key, image.data)
                            job.add_done_callback(lambda _: self._wake())
        for key in self._jobs.keys() - wanted:
            # One that has begun is left to finish, in case its request is sent again.
            if key in done or self._jobs[key].cancel():
                del self._jobs[key]
        return failed

    def forget(self, tenant: str) -> None:
        self._cache.forget(lambda key: key[0] == tenant)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _job(self, key: _Key, file: bytes) -> Floats:
        features = self._encode(file)
        self._cache.put(key, features.nbytes, features)
        return features
