"""A private cluster's temporary folder. One whose server was killed goes at the next start."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "affix-"
_LOCK = "in-use.lock"


@contextlib.contextmanager
def session_folder(base: str) -> Iterator[str]:
    _remove_abandoned(Path(base))
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=base)
    with open(os.path.join(folder, "new.lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, os.path.join(folder, _LOCK))  # So nobody finds it unlocked.
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(base: Path) -> None:
    for folder in base.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or no cluster's.
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / _LOCK).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
