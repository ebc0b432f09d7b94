"""Finds the GGUF file that a name means, and the folder that describes it."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from affix.engine.errors import ModelError
from affix.engine.models import hub
from affix.engine.models.gguf import header
from affix.engine.models.spec import Quantization
from affix.utils.file_cache import cache_folder, file_digest

# Raise this when a header would be translated otherwise.
_FOLDER = "gguf-v3"
# The largest vocabularies take a quarter of this.
_HEADER_BYTES = 48 << 20
# A later part only lists its tensors.
_LATER_HEADER_BYTES = 2 << 20
_UNSUPPORTED_NAME = re.compile(r"(?i)\b(?:TQ\d\w*|Q[12]_[01]\w*|Q4_0_\d_\d|NVFP4\w*)")
_PART = re.compile(r"-(\d{5})-of-(?!00000)(\d{5})\.gguf$")


class Described(NamedTuple):
    folder: Path
    quantization: Quantization
    commit: str | None = None


def describe_file(path: Path) -> Described:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError("it isn't a GGUF file; give one, or the folder with config.json")
    paths = [path.with_name(name) for name in _parts(path.name)]
    if missing := [each.name for each in paths if not each.is_file()]:
        raise ModelError(f"it is split, and its part {missing[0]} isn't beside it")
    key = hashlib.sha256("".join(map(file_digest, paths)).encode()).hexdigest()
    folder = _translated(key, lambda target: header.translate(paths, target))
    return Described(folder, _quantization(folder, tuple(str(each.resolve()) for each in paths)))


def describe_on_hub(repository: str, wanted: str, revision: str | None) -> Described:
    """`wanted` is a type such as Q4_K_M, or a file's name. Only the file's header is downloaded."""
    if found := _UNSUPPORTED_NAME.search(wanted):
        raise header.unsupported_type(found[0])
    commit, files = hub.list_files(repository, revision)
    names = _parts(name := choose_file(files, wanted))
    if missing := [each for each in names if each not in files]:
        raise ModelError(f"its {wanted} is split, and lacks the part {missing[0]}")

    def translate(target: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="affix-") as scratch:
            openings = []
            for part, each in enumerate(names):
                (own := Path(scratch, str(part))).mkdir()
                size = _LATER_HEADER_BYTES if part else _HEADER_BYTES
                openings.append(hub.fetch_opening(repository, commit, each, size, own))
            header.translate(openings, target)

    folder = _translated(hashlib.sha256(f"{commit}/{name}".encode()).hexdigest(), translate)
    return Described(folder, _quantization(folder, names), commit)


def choose_file(files: Collection[str], wanted: str) -> str:
    """A whole file if there is one, and else a split one's first part."""
    models = (name for name in files if name.endswith(".gguf") and "mmproj" not in name)
    offered = sorted({_parts(name)[0] for name in models})
    stem = _PART.sub("", wanted).removesuffix(".gguf")
    ending = re.compile(rf"(?i)(^|[-./]){re.escape(stem)}\.gguf$")
    matches = [name for name in offered if ending.search(_PART.sub(".gguf", name))]
    if not matches:
        raise ModelError(
            f"it has no GGUF file for {wanted!r}, only: {', '.join(offered) or 'none'}"
        )
    best = [name for name in matches if not _PART.search(name)] or matches
    if len(best) > 1:
        raise ModelError(f"{wanted} could mean {' or '.join(best)}; give the name after the colon")
    return best[0]


def _parts(name: str) -> tuple[str, ...]:
    """The names of all a model's files, given one."""
    if not (found := _PART.search(name)):
        return (name,)
    stem, count = name[: found.start()], found[2]
    return tuple(f"{stem}-{part + 1:05}-of-{count}.gguf" for part in range(int(count)))


def _translated(key: str, translate: Callable[[Path], None]) -> Path:
    """Building a tokenizer takes seconds, so the result is kept."""
    folder = cache_folder() / _FOLDER / key
    if folder.is_dir():
        return folder
    with suppress(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(folder.parent, os.W_OK):
        folder = Path(_own_folder().name, key)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (written := Path(scratch, key)).mkdir()
        translate(written)
        try:
            written.rename(folder)
        except OSError:
            if not folder.is_dir():  # Else another process was quicker.
                raise
    return folder


@cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="affix-")


def _quantization(folder: Path, files: tuple[str, ...]) -> Quantization:
    entries = header.read_entries(folder)
    counts = header.layer_types(entries)
    name = " ".join(["GGUF", "+".join(kind for kind, _ in counts.most_common())])
    if not any(entry.kind in header.INTEGER_TYPES for entry in entries.values()):
        return Quantization("gguf", name, None, files=files)
    total = sum(header.INTEGER_TYPES.get(kind, 16) * count for kind, count in counts.items())
    head = entries.get("output.weight") or entries["token_embd.weight"]
    bits = total / max(1, counts.total())
    return Quantization("gguf", name, bits, header.INTEGER_TYPES.get(head.kind), files)
