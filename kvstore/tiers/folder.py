"""The folder of one store's KV files."""

import errno
import fcntl
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from stat import S_ISREG

from affix.kvstore.entries import CacheEntry
from affix.kvstore.status import StoreError
from affix.kvstore.threads import DISK_SECONDS, Deadline, StalledError
from affix.kvstore.tiers.files import PARTIAL_SUFFIX, SUFFIX, Header, Outgoing, path_of, read_header

# Left free on the disk, which the registry and the logs may share.
_SPARE_BYTES = 64 << 20
# Deleting a file is allowed as long as writing this much.
_DELETION_BYTES = 1 << 20
_FIRST_EXPIRING_FORMAT = 3
_KEY = re.compile("[0-9a-f]+")


class Folder:
    """The first numbered folder under `root` that no living store has locked.

    Stores that share a disk thus keep apart, and one that restarts finds files again.
    """

    def __init__(self, root: Path) -> None:
        self.deadline = Deadline("the disk tier", DISK_SECONDS)
        self._unwanted = deque[bytes]()
        self._abandoned: dict[tuple[Path, int], Header | None] = {}
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            slots = (root.absolute() / str(number) for number in count())
            self.path, self._lock = next(filter(None, map(_claim, slots)))
        except OSError as error:
            raise StoreError(f"can't keep the disk cache in {root}: {error}") from error

    def scan(self) -> Iterator[tuple[Header, int, float] | None]:
        """Each file's header, size and last use, oldest first; None for a damaged one."""
        for path, stat in _files(self.path):
            if header := _header_of(path, stat):
                yield header, stat.st_size, _last_use(self.path, header, stat)
            else:
                _unlink(path)
                yield None

    def write(self, key: bytes, outgoing: Outgoing, used_at: float) -> None:
        def write() -> None:
            self._delete_unwanted()
            path = path_of(self.path, key)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self.path).free < outgoing.size + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            outgoing.write(path, used_at)

        try:
            self.deadline.run(write, outgoing.size)
        except StalledError:
            self.remove(key)
            raise

    def touch(self, keys: Iterable[bytes]) -> None:
        def touch() -> None:
            for key in keys:
                os.utime(path_of(self.path, key))

        with suppress(OSError):
            self.deadline.run(touch)

    def remove(self, key: bytes) -> None:
        """Instant. The file goes at the next `sweep` or `write` that the disk answers."""
        self._unwanted.append(key)

    def sweep(self) -> None:
        """Raises `StoreError` if the disk doesn't answer."""
        if self._unwanted:
            self.deadline.run(self._delete_unwanted, len(self._unwanted) * _DELETION_BYTES)

    def purge_abandoned(self, unwanted: Callable[[CacheEntry, float], bool]) -> None:
        """Deletes files, by their item and last use, from the folders that no store has now."""
        known, headers = self._abandoned, {}
        slots = [slot for slot in self.path.parent.glob("*/") if slot.name.isdigit()]
        for slot in (slot for slot in slots if slot != self.path and _is_abandoned(slot)):
            for path, stat in _files(slot):
                file = path, stat.st_mtime_ns
                header = headers[file] = known.get(file) or _header_of(path, stat)
                if header is None or unwanted(header.item, _last_use(slot, header, stat)):
                    _unlink(path)
        self._abandoned = headers

    def close(self) -> None:
        os.close(self._lock)

    def _delete_unwanted(self) -> None:
        with suppress(IndexError):
            while path := path_of(self.path, self._unwanted.popleft()):
                _unlink(path.with_suffix(PARTIAL_SUFFIX))  # So that a stalled write never lands.
                _unlink(path)


def _files(slot: Path) -> list[tuple[Path, os.stat_result]]:
    """Oldest first. Deletes those that were never finished."""
    found = []
    for path in slot.glob("??/*"):
        if _KEY.fullmatch(path.stem) and path.suffix == PARTIAL_SUFFIX:
            _unlink(path)
        elif _KEY.fullmatch(path.stem) and path.suffix == SUFFIX:
            with suppress(OSError):
                found.append((path, path.stat()))
    return sorted(found, key=lambda pair: pair[1].st_mtime_ns)


def _header_of(path: Path, stat: os.stat_result) -> Header | None:
    return read_header(path) if S_ISREG(stat.st_mode) else None


def _last_use(slot: Path, header: Header, stat: os.stat_result) -> float:
    """Files from before KV expired count as used when they were first seen."""
    if header.format < _FIRST_EXPIRING_FORMAT:
        with suppress(OSError):
            if not (marker := slot / "upgraded").exists():
                marker.touch()
            return max(stat.st_mtime, marker.stat().st_mtime)
    return stat.st_mtime


def _is_abandoned(slot: Path) -> bool:
    with suppress(OSError):
        if claimed := _claim(slot):
            os.close(claimed[1])
            return True
    return False


def _claim(slot: Path) -> tuple[Path, int] | None:
    slot.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(slot, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return slot, lock


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
