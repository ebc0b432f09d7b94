"""Reads the documents that `affix collection sync` sends: a folder's files, or a file's chunks."""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from affix.engine.text.parts import span_id
from affix.utils import records
from affix.utils.images import data_url, decode_image, image_format, image_id
from affix.utils.records import Record, Records, column_name
from affix.utils.text import decoded, encoding_of, is_unicode, unpacked

_TEXT_FIELDS = ("text", "page_content", "content")
_NAME_FIELDS = ("name", "id", "chunk_id", "node_id")
_CHUNK_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
_CHUNK_OPENING = re.compile(rb'PAR1|[\s\[\xef\xbb\xbf]*\{\s*"')
_LARGEST_FILE = 16 << 20
_BINARY = re.compile(r"\A%PDF-|[\0-\x07\x0e-\x19\x1c-\x1f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--encoding", type=_encoding, help="of files that aren't Unicode (default: a guess)")
    add("--text-field", metavar="FIELD", help="a chunk's (default: text, page_content or content)")
    add("--name-field", metavar="FIELD", help="a chunk's (default: name, id, or its text's hash)")


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"there is no text encoding {name!r}") from None
    return name


class CorpusText(NamedTuple):
    name: str
    text: str
    image_id: str | None = None
    """Makes the text an image's data URL."""

    @property
    def id(self) -> str:
        return self.image_id or span_id(self.text)

    @property
    def fields(self) -> dict[str, str]:
        return {"name": self.name, "image" if self.image_id else "text": self.text}


@dataclass
class Corpus:
    """Notes what is there but wasn't read, since the server must keep its copy of that."""

    source: Path
    text_field: str | None
    name_field: str | None
    encoding: str | None
    warn: Callable[[str], None]
    images: bool = False
    """Whether an image's file is a document too."""

    def __post_init__(self) -> None:
        self.skipped = set[str]()
        self._is_folder = self.source.is_dir()
        self._lists_all = True

    def read(self) -> Iterator[CorpusText]:
        """Texts have no whitespace at their ends."""
        has_fields = self.text_field or self.name_field
        if self._is_folder and has_fields:
            raise ValueError("--text-field and --name-field are for a file of chunks, not a folder")
        if self._is_folder:
            yield from self._files()
            return
        with records.naming(self.source):
            data, suffixes = unpacked(self.source), map(str.lower, self.source.suffixes)
            if has_fields or _CHUNK_SUFFIXES.intersection(suffixes) or _CHUNK_OPENING.match(data):
                yield from self._chunks(self._records(data))
            else:
                self._lists_all = False  # One document says nothing of the others.
                yield self._document(self.source.name, data)

    def skip(self, name: str, reason: str, text: str = "", place: str | None = None) -> None:
        self.warn(f"Skipped {place or name}: {reason}.")
        self.skipped.add(name)
        if self._lists_all and name == span_id(text):
            self.warn("It has no name and could be any document's new text, so none is removed.")
            self._lists_all = False

    def may_hold(self, name: str) -> bool:
        """Whether a document that wasn't read may be there all the same."""
        folders = map(Path.as_posix, Path(name).parents) if self._is_folder else ()
        return not (self._lists_all and self.skipped.isdisjoint([name, *folders]))

    def _files(self) -> Iterator[CorpusText]:
        def name_of(*parts: str) -> str:
            return Path(*parts).relative_to(self.source).as_posix()

        def unlisted(error: OSError) -> None:
            self.skip(name_of(error.filename), str(error.strerror), place=error.filename)

        for parent, folders, files in os.walk(self.source, onerror=unlisted):
            folders[:] = sorted(filter(_is_visible, folders))
            links = [each for each in folders if os.path.islink(Path(parent, each))]
            for file in sorted(filter(_is_visible, files + links)):
                path, name = Path(parent, file), name_of(parent, file)
                try:
                    if not path.is_file():
                        raise ValueError("it is neither a regular file nor a link to one")
                    yield self._document(name, unpacked(path, _LARGEST_FILE))
                except (OSError, ValueError) as error:
                    self.skip(name, getattr(error, "strerror", None) or str(error))

    def _document(self, name: str, data: bytes) -> CorpusText:
        if _SURROGATE.search(name):
            raise ValueError("its name isn't UTF-8")
        if self.images and image_format(data):
            try:
                return CorpusText(name, data_url(data), image_id(decode_image(data)))
            except ValueError as error:
                raise ValueError(f"it {error}") from None
        text = self._text(name, data).strip()
        if not text or _BINARY.search(text):
            raise ValueError("it is binary" if text else "it is empty")
        return CorpusText(name, text)

    def _text(self, name: str, data: bytes) -> str:
        text = decoded(data, encoding := encoding_of(data, self.encoding))
        if encoding and not is_unicode(encoding):
            self.warn(f"Read {name} as {encoding}. If that is wrong, give --encoding.")
        return text

    def _records(self, data: bytes) -> Records:
        if records.is_parquet(data):
            return records.parquet_records(data)
        columns = [column_name(self.text_field)] if self.text_field else _TEXT_FIELDS
        try:
            return records.text_records(self._text(self.source.name, data), columns)
        except records.NoHeaderError as error:
            raise ValueError(f"{error}; give --text-field") from None

    def _chunks(self, chunks: Records) -> Iterator[CorpusText]:
        """A chunk with no name is named by its id, so that its place in the file doesn't matter."""
        seen: dict[str, tuple[str, str]] = {}
        for place, record in chunks:
            text = _field(record, self.text_field, _TEXT_FIELDS)
            if not isinstance(text, str):
                wanted = self.text_field or " or ".join(_TEXT_FIELDS)
                fields = ", ".join(list(record)[:20])
                raise ValueError(f"{place}: no text in {wanted}; give --text-field, from {fields}")
            given = _field(record, self.name_field, _NAME_FIELDS)
            if (self.name_field and given is None) or not isinstance(given, str | int | None):
                field = self.name_field or "name"
                raise ValueError(f"{place}: its {field} isn't text or a whole number")
            id = span_id(text := text.strip())
            name = id if given in (None, "") else str(given)
            if half := _SURROGATE.search(name + text):
                raise ValueError(f"{place}: {half[0]!a} is half a character, such as a cut emoji")
            if not text:
                self.skip(name, "it is empty", place=place)
            elif name not in seen:
                seen[name] = place, id
                yield CorpusText(name, text)
            elif seen[name][1] != id:
                raise ValueError(
                    f"{place}: {seen[name][0]} is also named {name!r}; "
                    "give --name-field, or no names"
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
