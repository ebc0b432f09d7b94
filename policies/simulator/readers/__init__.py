"""Reads a trace as it was published, and says how it did."""

from dataclasses import replace
from pathlib import Path

from affix.policies.recording import TRACE_FORMAT
from affix.policies.simulator.readers.accesses import (
    AccessReader,
    ObjectReader,
    is_oracle_general,
    read_oracle_general,
    reader_for_keys,
)
from affix.policies.simulator.readers.blocks import BailianReader, MooncakeReader
from affix.policies.simulator.readers.cells import BARE_KEY
from affix.policies.simulator.readers.conversations import ConversationReader
from affix.policies.simulator.readers.interface import ASSUMED_BLOCK_TOKENS, Reading, TraceReader
from affix.policies.simulator.readers.recorded import RecordingReader
from affix.policies.simulator.readers.rows import ID_LINES, rows_in
from affix.policies.simulator.trace import Trace
from affix.utils.garbage import without_collection
from affix.utils.records import Record, naming
from affix.utils.text import unpacked

_READERS: dict[str, type[TraceReader]] = {
    "mooncake": MooncakeReader,
    "bailian": BailianReader,
    "weka": ConversationReader,
    "accesses": AccessReader,
    "recorded": RecordingReader,
    "libcachesim-csv": ObjectReader,
    ID_LINES: ObjectReader,
}
_ORACLE_GENERAL = "oracle-general"
TRACE_FORMATS = (*_READERS, _ORACLE_GENERAL)
_CONVERSATION_SUFFIXES = {".json", ".jsonl"}


def read_trace(
    path: str | Path,
    block_tokens: int = ASSUMED_BLOCK_TOKENS,
    *,
    trace_format: str | None = None,
    key_column: str | None = None,
    time_unit: str | None = None,
    seed: int = 0,
) -> Trace:
    """Reads a file, or a folder of conversations. Errors name the file and the line.

    What isn't given is told from the content, and the trace's `notes` say what was decided.
    """
    if trace_format not in (None, *TRACE_FORMATS):
        raise ValueError(f"no trace format {trace_format!r}: there are {', '.join(TRACE_FORMATS)}")
    path = Path(path)
    reading = Reading(block_tokens, trace_format, key_column, time_unit, seed)
    # Millions of small objects and no cycles: collecting would double the time.
    with without_collection():
        reader = _read_folder(path, reading) if path.is_dir() else _read_file(path, reading)
        with naming(path):
            if reader is None or not (trace := reader.finish()).calls:
                raise ValueError("there are no requests in it")
    return replace(trace, notes=(reader.description, *reading.notes))


def _read_file(
    path: Path, reading: Reading, reader: TraceReader | None = None
) -> TraceReader | None:
    with naming(path):
        data = unpacked(path)
        binary = not (reader or reading.trace_format) and is_oracle_general(data)
        if binary or reading.trace_format == _ORACLE_GENERAL:
            return read_oracle_general(data, reading)
        for place, row in rows_in(data, reading):
            try:
                reader = reader or _reader_for(row, reading)(reading)
                reader.add(row)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
    return reader


def _read_folder(folder: Path, reading: Reading) -> TraceReader:
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = [path for path in visible if path.is_file() and _holds_conversations(path)]
    with naming(folder):
        if not files or reading.trace_format not in (None, "weka"):
            raise ValueError("a folder must hold conversations in .json files; else name one file")
        reader = ConversationReader(reading)
    for path in files:
        _read_file(path, reading, reader)
    if others := sorted(set(visible) - set(files)):
        reading.note(f"left out {len(others):,} that aren't .json files, such as {others[0].name}")
    return reader


def _holds_conversations(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz").removesuffix(".zst")
    return Path(name).suffix in _CONVERSATION_SUFFIXES


def _reader_for(row: Record, reading: Reading) -> type[TraceReader]:
    if reading.trace_format or BARE_KEY in row:
        return _READERS[reading.trace_format or ID_LINES]
    if row.get("format") == TRACE_FORMAT or {"spans", "prefix"} <= row.keys():
        return RecordingReader
    if isinstance(row.get("requests"), list):
        return ConversationReader
    ids = row.get(reading.key_column or "hash_ids")
    is_list = isinstance(ids, list) or (isinstance(ids, str) and ids.startswith("["))
    if is_list or ("hash_ids" in row and reading.key_column in (None, "hash_ids")):
        return BailianReader if "parent_chat_id" in row else MooncakeReader
    return reader_for_keys(row, reading)
