"""What is kept between runs to start sooner: compiled kernels, and the hashes of weights."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

_SHA256 = re.compile("[0-9a-f]{64}")
_WORTH_REMEMBERING_BYTES = 16 << 20


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "affix")


def file_digest(path: Path) -> str:
    """SHA-256, without reading gigabytes of weights at every start."""
    # The hub's cache links each large file to a blob named by its SHA-256.
    blob = path.readlink() if path.is_symlink() else path
    if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name):
        return blob.name
    status = path.stat()
    if status.st_size < _WORTH_REMEMBERING_BYTES:
        return _hash(path)

    # The change time, unlike the modification time, can't be set back by a copy.
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
    note = cache_folder() / "digests-v1" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    with suppress(OSError, ValueError):
        noted = note.read_text()
        if noted.startswith(stamp) and _SHA256.fullmatch(noted, len(stamp)):
            return noted.removeprefix(stamp)
    digest = _hash(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(stamp + digest)
    return digest


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
