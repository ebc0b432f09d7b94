"""The folder of one store's KV files."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from affix.kvstore.items import Item
from affix.kvstore.status import StoreError
from affix.kvstore.tiers.files import PARTIAL_SUFFIX, SUFFIX, Outgoing, path_of, read_item

# Left free on the disk, which the registry and the logs may share.
_SPARE_BYTES = 64 << 20
_KEY = re.compile("[0-9a-f]+")


class Folder:
    """The first numbered folder under `root` that no living store has locked.

    Stores that share a disk thus keep apart, and one that restarts finds files again.
    """

    def __init__(self, root: Path) -> None:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            slots = (root.absolute() / str(number) for number in count())
            self.path, self._lock = next(filter(None, map(_claim, slots)))
        except OSError as error:
            raise StoreError(f"can't keep the disk cache in {root}: {error}") from error

    def scan(self) -> Iterator[tuple[Item, int] | None]:
        """Each file's item and size, least recently used first; None for a damaged one."""
        for partial in self._files(PARTIAL_SUFFIX):
            _unlink(partial)
        found = []
        for path in self._files(SUFFIX):
            with suppress(OSError):
                found.append((path.stat(), path))
        for stat, path in sorted(found, key=lambda pair: pair[0].st_mtime_ns):
            item = read_item(path)
            if item is None:
                _unlink(path)
            yield (item, stat.st_size) if item else None

    def write(self, key: bytes, outgoing: Outgoing) -> None:
        path = path_of(self.path, key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if shutil.disk_usage(self.path).free < outgoing.size + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        outgoing.write(path)

    def touch(self, key: bytes) -> None:
        with suppress(OSError):
            os.utime(path_of(self.path, key))

    def remove(self, key: bytes) -> None:
        _unlink(path_of(self.path, key))

    def close(self) -> None:
        os.close(self._lock)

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
