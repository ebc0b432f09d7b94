"""libCacheSim's binary format: a time, an id, a size and the next access, in 24 bytes."""

import struct

from affix.policies.simulator.readers.accesses import ObjectReader
from affix.policies.simulator.readers.cells import BARE_KEY
from affix.policies.simulator.readers.interface import Reader, Reading

_RECORD = struct.Struct("<IQIq")
_NEVER = (-1, -2, 2**63 - 1)
# Text that is read as a next access, even in UTF-32, is a larger number than this.
_LONGEST_TRACE = 1 << 35
_SAMPLE = 1000


def looks_like(data: bytes) -> bool:
    """The format has no signature, but each record's next access must lie ahead of it."""
    sample = data[: min(len(data) // _RECORD.size, _SAMPLE) * _RECORD.size]
    upcoming = [record[-1] for record in _RECORD.iter_unpack(sample)]
    return bool(upcoming) and all(
        at in _NEVER or index < at < _LONGEST_TRACE for index, at in enumerate(upcoming)
    )


def read(data: bytes, reading: Reading) -> Reader:
    reading.refuse_key_column("oracleGeneral files")
    if spare := len(data) % _RECORD.size:
        raise ValueError(
            f"record {len(data) // _RECORD.size + 1:,} is cut short: "
            f"oracleGeneral has {_RECORD.size} bytes a record, and this one has {spare}"
        )
    reader = ObjectReader(reading)
    reader.description = "oracleGeneral accesses, with one block for each object"
    empty = 0
    for time, key, size, _ in _RECORD.iter_unpack(data):
        if size:
            reader.add({"time": time, BARE_KEY: key})
        else:
            empty += 1
    if empty:
        reading.note(f"left out {empty:,} of size 0, as libCacheSim does")
    return reader
