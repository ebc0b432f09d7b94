"""A file's bytes, unpacked, and then as text."""

import io
from pathlib import Path

from affix.utils.sizes import format_size

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_LARGEST_FILE = 2 << 30


def unpacked(path: Path, limit: int | None = None) -> bytes:
    """Its content, though gzip or Zstandard compressed it."""
    limit, content = limit or _LARGEST_FILE, io.BytesIO()
    with path.open("rb") as file:
        start = file.peek(4)[:4]
        if start == b"PK\x03\x04":
            raise ValueError("this is a zip archive or a workbook: unpack it, or save it as text")
        stream = file
        if codec := _CODECS.get(start[:2]) or _CODECS.get(start):
            import pyarrow

            stream = pyarrow.CompressedInputStream(file, codec)
        try:
            while content.write(stream.read(1 << 20)):
                if content.tell() > limit:
                    raise ValueError(f"it holds over {format_size(limit)}, the most that is read")
        except OSError as error:
            raise ValueError(f"damaged {codec or 'or unreadable'} file: {error}") from None
    return content.getvalue()


def encoding_of(data: bytes, stated: str | None = None, *, xml: bool = False) -> str | None:
    """chardet's answer, which is None for binary data, and for text full of control codes.

    `stated` overrides it, unless the data is Unicode or, with `xml`, declares its own.
    """
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, compat_names=False)
    encoding = found["encoding"]
    declared = xml and (found["mime_type"] == "text/xml" or "2022" in str(encoding))
    return encoding if declared or is_unicode(encoding) else stated or encoding


def is_unicode(encoding: str | None) -> bool:
    return str(encoding).startswith(("ascii", "utf"))


def decode_text(data: bytes, *, xml: bool = False) -> str:
    """For keys, settings and markup, which a guess mustn't alter. Raises `UnicodeDecodeError`."""
    return data.decode(encoding_of(data, "utf-8", xml=xml) or "utf-8")


def decoded(data: bytes, encoding: str | None) -> str:
    """Lines end in a newline alone, as Python reads them."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8").read()
    except UnicodeDecodeError as error:
        if encoding is None:
            raise ValueError("it is binary") from None
        line = text_before(error).count("\n") + 1
        raise ValueError(
            f"line {line}: byte 0x{error.object[error.start]:02X} isn't valid "
            f"{encoding.upper()}: save the file as UTF-8"
        ) from None


def text_before(error: UnicodeDecodeError) -> str:
    """What came before the bad byte, from which to tell its line."""
    return error.object[: error.start].decode(error.encoding, "ignore")
