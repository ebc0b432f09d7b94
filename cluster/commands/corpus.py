"""Reads the documents that `affix collection sync` sends: a folder's files, or a file's chunks."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from affix.engine.text.parts import span_id
from affix.policies.formats.records import Record, column_name, read_records, read_text

_TEXT_FIELDS = ("text", "page_content", "content")
_NAME_FIELDS = ("name", "id", "chunk_id", "node_id")
_LARGEST_FILE = 16 << 20
_PRINTED_CONTROLS = "\t\n\v\f\b\x1b"
_BINARY = frozenset(map(chr, range(32))) - frozenset(_PRINTED_CONTROLS)


class Entry(NamedTuple):
    name: str
    text: str


class Skipped(NamedTuple):
    name: str
    reason: str
    is_gone: bool = True
    """False for what should be a document, so that the server keeps the copy that it has."""


def read_corpus(
    path: Path, text_field: str | None = None, name_field: str | None = None
) -> Iterator[Entry | Skipped]:
    """Texts have no whitespace at their ends."""
    if not path.is_dir():
        return _chunks(path, text_field, name_field)
    if text_field or name_field:
        raise ValueError("--text-field and --name-field are for a file of chunks, not a folder")
    return _files(path)


def _files(folder: Path) -> Iterator[Entry | Skipped]:
    # A folder that can't be listed would look like one whose documents are gone.
    for parent, folders, files in os.walk(folder, onerror=_raise):
        folders[:] = sorted(filter(_is_visible, folders))
        for path in (Path(parent, name) for name in folders):
            if path.is_symlink():
                yield Skipped(path.relative_to(folder).as_posix(), "it is a link to a folder")
        for path in (Path(parent, name) for name in sorted(filter(_is_visible, files))):
            yield _file(path, path.relative_to(folder).as_posix())


def _file(path: Path, name: str) -> Entry | Skipped:
    if not name.isprintable():
        return Skipped(name, "its name isn't printable text")
    try:
        if not path.is_file():
            return Skipped(name, "it isn't a regular file")
        if path.stat().st_size > _LARGEST_FILE:
            return Skipped(name, "it is too large to be one document")
        text = read_text(path).strip()
    except OSError as error:
        return Skipped(name, str(error.strerror), is_gone=False)
    except ValueError:
        return Skipped(name, "it is binary, or in an encoding other than Unicode and Windows-1252")
    if not _BINARY.isdisjoint(text) or text.startswith("%PDF-"):
        return Skipped(name, "it is binary")
    return Entry(name, text) if text else Skipped(name, "it is empty")


def _chunks(
    path: Path, text_field: str | None, name_field: str | None
) -> Iterator[Entry | Skipped]:
    """A chunk without a name is named by its id, so that its place in the file doesn't matter."""
    seen: dict[str, tuple[str, str]] = {}
    for place, record in read_records(path):
        where = f"{path}: {place}"
        text = _field(record, text_field, _TEXT_FIELDS)
        if not isinstance(text, str):
            wanted = text_field or " or ".join(_TEXT_FIELDS)
            fields = ", ".join(list(record)[:20])
            raise ValueError(f"{where}: no text in {wanted}; give --text-field, from {fields}")
        given, id = _field(record, name_field, _NAME_FIELDS), span_id(text := text.strip())
        if (name_field and given is None) or not isinstance(given, str | int | None):
            raise ValueError(f"{where}: its {name_field or 'name'} isn't text or a whole number")
        name = id if given in (None, "") else str(given)
        if not text:
            yield Skipped(place, "it is empty")
        elif name not in seen:
            seen[name] = place, id
            yield Entry(name, text)
        elif seen[name][1] != id:
            raise ValueError(
                f"{where}: {seen[name][0]} is also named {name!r}; give --name-field, or no names"
            )


def _field(record: Record, chosen: str | None, usual: tuple[str, ...]) -> object:
    if chosen in record:
        return record[chosen]
    fields = {column_name(name): value for name, value in record.items() if value is not None}
    wanted = [column_name(chosen)] if chosen else usual
    return next((fields[name] for name in wanted if name in fields), None)


def _is_visible(name: str) -> bool:
    """Not `.git`, `.DS_Store` and the like, nor an editor's lock or backup."""
    return not (name.startswith((".", "~$")) or name.endswith("~"))


def _raise(error: OSError) -> None:
    raise error
