"""The folder of one store's KV files."""

import errno
import fcntl
import os
import re
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from stat import S_ISREG

from affix.kvstore.deadline import DISK_SECONDS, Deadline, StalledError
from affix.kvstore.status import StoreError
from affix.kvstore.tiers.files import PARTIAL_SUFFIX, SUFFIX, Header, Outgoing, path_of, read_header

# Left free on the disk, which the registry and the logs may share.
_SPARE_BYTES = 64 << 20
# Deleting a file is allowed as long as writing this much.
_DELETION_BYTES = 1 << 20
_KEY = re.compile("[0-9a-f]+")


class Folder:
    """The first numbered folder under `root` that no living store has locked.

    Stores that share a disk thus keep apart, and one that restarts finds files again.
    """

    def __init__(self, root: Path) -> None:
        self.deadline = Deadline("the disk tier", DISK_SECONDS)
        self._unwanted = deque[bytes]()
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            slots = (root.absolute() / str(number) for number in count())
            self.path, self._lock = next(filter(None, map(_claim, slots)))
        except OSError as error:
            raise StoreError(f"can't keep the disk cache in {root}: {error}") from error

    def scan(self) -> Iterator[tuple[Header, int] | None]:
        """Each file's header and size, least recently used first; None for a damaged one."""
        for partial in self._files(PARTIAL_SUFFIX):
            _unlink(partial)
        found = []
        for path in self._files(SUFFIX):
            with suppress(OSError):
                found.append((path.stat(), path))
        for stat, path in sorted(found, key=lambda pair: pair[0].st_mtime_ns):
            header = read_header(path) if S_ISREG(stat.st_mode) else None
            if header is None:
                _unlink(path)
            yield (header, stat.st_size) if header else None

    def write(self, key: bytes, outgoing: Outgoing) -> None:
        def write() -> None:
            self._delete_unwanted()
            path = path_of(self.path, key)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self.path).free < outgoing.size + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            outgoing.write(path)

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
        if self._unwanted:
            with suppress(StoreError):
                self.deadline.run(self._delete_unwanted, len(self._unwanted) * _DELETION_BYTES)

    def close(self) -> None:
        os.close(self._lock)

    def _delete_unwanted(self) -> None:
        with suppress(IndexError):
            while path := path_of(self.path, self._unwanted.popleft()):
                _unlink(path.with_suffix(PARTIAL_SUFFIX))  # So that a stalled write never lands.
                _unlink(path)

    def _files(self, suffix: str) -> list[Path]:
        paths = self.path.glob(f"??/*{suffix}")
        return [path for path in paths if _KEY.fullmatch(path.stem)]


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
