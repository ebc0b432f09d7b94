"""Finished measurements, kept on disk so that an interrupted evaluation goes on."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_VERSION = 1


class Journal:
    """A measurement is found by a hash of all its inputs, so a stale one is never used."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: dict[str, Any] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # A kill can cut a line short. That measurement is made again.
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self._values[entry["key"]] = entry["value"]

    def __contains__(self, inputs: object) -> bool:
        return _key(inputs) in self._values

    def recall(self, inputs: object, measure: Callable[[], Any], **labels: str) -> Any:
        """`inputs` is known by its repr. `labels` are written beside the value, for readers."""
        key = _key(inputs)
        if key not in self._values:
            self._values[key] = measure()
            with self._path.open("a", encoding="utf-8") as file:
                # The newline goes first, to end a line that was cut short.
                separator = "\n" if file.tell() else ""
                file.write(
                    separator + json.dumps({**labels, "value": self._values[key], "key": key})
                )
        return self._values[key]


def _key(inputs: object) -> str:
    return hashlib.sha256(repr((_VERSION, inputs)).encode()).hexdigest()[:32]
