"""The disk format: one Arrow IPC file for each block. docs/storage.md describes it."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from affix.kvstore.entries import ANY_SOURCE, CacheEntry, Retention
from affix.kvstore.shapes import KVShape
from affix.kvstore.threads import Deadline, spread
from affix.kvstore.tiers.block import ARROW_TYPES, Block, Keys, MappedFile

log = logging.getLogger(__name__)

FORMAT = 3
"""Format 2 added `pages`, and format 3 an item's `sources` and `retention`."""
SUFFIX = ".arrow"
PARTIAL_SUFFIX = ".partial"
_AXES = ["layer", "key_or_value", "head", "token", "channel"]
# Checksummed piece by piece, so that several threads can check one file.
_PIECE_BYTES = 4 << 20
_DAMAGE = (OSError, pa.ArrowException, ValueError, LookupError, TypeError)


class Header(NamedTuple):
    item: CacheEntry
    pages: Keys
    shape: KVShape
    checksums: list[int]
    format: int


class Stored(NamedTuple):
    """The block that holds some key."""

    key: bytes
    size: int
    retention: Retention


def path_of(folder: Path, key: bytes) -> Path:
    name = key.hex()
    return folder / name[:2] / f"{name}{SUFFIX}"


class Outgoing:
    """A block made ready for the disk, so that its file's size is known beforehand."""

    def __init__(self, block: Block) -> None:
        description = _describe(block)
        pieces = _pieces(block)
        checksums = [crc32(description), *map(crc32, pieces)]
        metadata = {
            "affix.format": str(FORMAT),
            "affix.kv": description,
            "affix.crc32": json.dumps(checksums),
        }
        self._batch = pa.record_batch([block.values], names=["kv"], metadata=metadata)
        counter = pa.MockOutputStream()
        self._stream(counter)
        self.size: int = counter.size()

    def write(self, path: Path, used_at: float) -> None:
        """Atomic, and not synced: what a power cut tears fails its checksum."""
        partial = path.with_suffix(PARTIAL_SUFFIX)
        try:
            with pa.OSFile(os.fspath(partial), "wb") as sink:
                self._stream(sink)
            os.utime(partial, (used_at, used_at))
            partial.replace(path)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise

    def _stream(self, sink: pa.NativeFile) -> None:
        with pa.ipc.new_file(sink, self._batch.schema) as writer:
            writer.write_batch(self._batch)


def read_header(path: Path) -> Header | None:
    """What a file holds, from its footer alone. None if that is damaged or of another format."""
    try:
        with pa.OSFile(os.fspath(path)) as source:
            return _header(pa.ipc.open_file(source).schema, path)
    except _DAMAGE as error:
        log.warning("ignoring the KV file %s: %s", path, error)
        return None


def read_stored(
    folder: Path, wanted: Sequence[Stored | None], deadline: Deadline, *, mapped: bool = True
) -> list[Block | None]:
    """Reads each file once. Raises `StoreError` if the disk stalls."""
    sizes = {stored.key: stored.size for stored in wanted if stored}
    paths = [path_of(folder, key) for key in sizes]
    read = deadline.run(lambda: read_blocks(paths, mapped=mapped), sum(sizes.values()))
    blocks = dict(zip(sizes, read, strict=True))
    return [blocks[stored.key] if stored else None for stored in wanted]


def read_blocks(paths: Sequence[Path], *, mapped: bool = True) -> list[Block | None]:
    """Verified blocks, and None for each file that is missing or damaged.

    Mapped blocks are views of the page cache, to be used at once; the others can be kept.
    """
    # All are asked for before any is waited for, so that the disk reads them side by side.
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
    opened = [_open(path, mapped) for path in paths]
    pieces = [piece for block, _ in opened if block for piece in _pieces(block)]
    actual = iter(spread(crc32, pieces, sum(map(len, pieces))))
    blocks = []
    for path, (block, expected) in zip(paths, opened, strict=True):
        if block and list(islice(actual, len(_pieces(block)))) != expected:
            log.warning("the KV file %s fails its checksum", path)
            block = None
        blocks.append(block)
    return blocks


def unchanged(blocks: Iterable[Block]) -> bool:
    """Whether mapped blocks still pass their checksums. A view shows later writes to its file."""
    pieces, expected = [], []
    for block in blocks:
        if block.mapped:
            if not block.readable():
                return False
            pieces += _pieces(block)
            expected += block.mapped.checksums
    return list(spread(crc32, pieces, sum(map(len, pieces)))) == expected


def _open(path: Path, mapped: bool) -> tuple[Block | None, list[int]]:
    try:
        with (pa.memory_map if mapped else pa.OSFile)(os.fspath(path)) as source:
            reader = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
            item, pages, shape, checksums, _ = _header(reader.schema, path)
            values = reader.get_batch(0).column("kv")
            file = MappedFile(path, source.size(), checksums) if mapped else None
            block = Block(item, shape, values, file, pages)
        values.validate()
        if values.type != ARROW_TYPES[shape.dtype] or values.nbytes != block.size:
            raise ValueError("its data doesn't match its layout")
        return block, checksums
    except _DAMAGE as error:
        log.warning("can't read the KV file %s: %s", path, error)
        return None, []


def crc32(data: bytes | memoryview) -> int:
    from zlib_ng import zlib_ng  # Several times as fast as zlib. Only a disk tier needs it.

    return zlib_ng.crc32(data)


def _pieces(block: Block) -> list[memoryview]:
    flat = block.bytes().reshape(-1).data
    return [flat[start : start + _PIECE_BYTES] for start in range(0, len(flat), _PIECE_BYTES)]


def _describe(block: Block) -> bytes:
    item, shape = block.item, block.shape
    description = {
        "item": {
            "key": item.key.hex(),
            "tokens": item.tokens,
            "span_ids": item.span_ids,
            "parent": item.parent.hex() if item.parent else None,
            "union": item.union,
            "tenant": item.tenant,
            "sources": sorted(item.sources),
            "retention": item.retention.name.lower(),
        },
        "text_tokens": item.text_tokens,
        "cost": item.cost,
        "axes": _AXES,
        "shape": [shape.layers, shape.parts, shape.kv_heads, item.tokens, shape.head_dim],
        "dtype": shape.dtype,
        "pages": [key.hex() for key in block.pages],
    }
    return json.dumps(description).encode()


def _header(schema: pa.Schema, path: Path) -> Header:
    metadata = schema.metadata or {}
    if not 1 <= (version := int(metadata[b"affix.format"])) <= FORMAT:
        raise ValueError(f"its format is {version}, not 1 to {FORMAT}")
    own, *checksums = json.loads(metadata[b"affix.crc32"])
    if crc32(metadata[b"affix.kv"]) != own:
        raise ValueError("its description fails its checksum")
    description = json.loads(metadata[b"affix.kv"])
    fields = description["item"]
    if fields["key"] != path.stem or description["axes"] != _AXES:
        raise ValueError("it holds another key or layout")
    is_span = bool(fields["span_ids"])
    fields["key"] = bytes.fromhex(fields["key"])
    fields["parent"] = bytes.fromhex(fields["parent"]) if fields["parent"] else None
    fields["span_ids"] = tuple(fields["span_ids"])
    fields["text_tokens"] = description.get("text_tokens")
    fields["cost"] = description.get("cost")
    fields["sources"] = frozenset(fields.get("sources", () if is_span else [ANY_SOURCE]))
    retention = fields.get("retention", "unknown" if is_span else "expiring")
    fields["retention"] = Retention[retention.upper()]
    layers, parts, heads, _, head_dim = description["shape"]
    pages = tuple(map(bytes.fromhex, description.get("pages", ())))
    shape = KVShape(layers, heads, head_dim, description["dtype"], parts)
    return Header(CacheEntry(**fields), pages, shape, checksums, version)
