"""Turns a file's bytes into text."""

_UNICODE = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be"),
)


def decode_text(data: bytes, code_page: str | None = None, *, xml: bool = False) -> str:
    """Reads UTF-8, UTF-16 or UTF-32. Raises `UnicodeDecodeError` at the first byte that isn't.

    A code page is never guessed, since a wrong one alters text without a word. One is read only
    if it is the caller's `code_page` or, with `xml`, if the file's XML declaration names it.
    """
    import chardet

    allowed = (*_UNICODE, code_page or "utf-8")
    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=None if xml else allowed,
        no_match_encoding=None,
    )
    encoding = (found["encoding"] or "").lower()
    # ISO 2022 is declared by its own escape sequences.
    declared = found["mime_type"] == "text/xml" or encoding.startswith(("iso-2022", "iso2022"))
    trusted = encoding and (not xml or declared or encoding in _UNICODE)
    return data.decode(encoding if trusted else "utf-8")


def text_before(error: UnicodeDecodeError) -> str:
    """What came before the bad byte, from which to tell its line."""
    return error.object[: error.start].decode(error.encoding, "ignore")
