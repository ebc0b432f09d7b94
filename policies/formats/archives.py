"""A file's bytes, unpacked if gzip or Zstandard compressed them."""

from functools import partial
from itertools import accumulate
from pathlib import Path

from affix.policies.sizes import format_size

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_LARGEST_FILE = 2 << 30


def unpacked(path: Path) -> bytes:
    _check_size(path.stat().st_size)
    data = path.read_bytes()
    if codec := _CODECS.get(data[:2]) or _CODECS.get(data[:4]):
        data = _decompressed(data, codec)
    if data.startswith(b"PK\x03\x04"):
        raise ValueError("this is a zip archive or a workbook: unpack it, or save it as text")
    return data


def _decompressed(data: bytes, codec: str) -> bytes:
    import pyarrow

    try:
        # A small file can unpack to any size, so that is found out before any of it is kept.
        stream = pyarrow.CompressedInputStream(pyarrow.BufferReader(data), codec)
        for size in accumulate(map(len, iter(partial(stream.read, 1 << 20), b""))):
            _check_size(size)
        return bytes(pyarrow.CompressedInputStream(pyarrow.BufferReader(data), codec).read())
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"damaged {codec} file: {error}") from None


def _check_size(size: int) -> None:
    if size > _LARGEST_FILE:
        limit = format_size(_LARGEST_FILE)
        raise ValueError(f"it holds over {limit}, the most that is read: cut it shorter")
