"""Traces as others publish them: Qwen-Bailian's, coding agents' and libCacheSim's."""

import gzip
import json
import random
import struct
from pathlib import Path

import pyarrow
import pytest

from affix.cluster.cli import main
from affix.policies.simulator import Case, read_trace, replay
from affix.utils import text

SAMPLES = Path(__file__).parents[1] / "fixtures/traces"


@pytest.fixture
def read(tmp_path):
    def read(content, *arguments, **options):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, *arguments, **options)

    return read


@pytest.fixture
def simulate(capsys):
    """Gives the one result, and what was said about the file."""

    def simulate(path, *options):
        assert main(["simulate", str(path), "--policy=lru", "--json", *options]) == 0
        printed = capsys.readouterr()
        [result] = json.loads(printed.out)
        return result, printed.err

    return simulate


def keys(trace):
    return [entry.key for call in trace.calls for entry in call.entries]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def oracle_general(*accesses):
    return b"".join(struct.pack("<IQIq", *access) for access in accesses)


def conversation(*requests, **fields):
    return {"block_size": 64, **fields, "requests": list(requests)}


def turn(t, *ids):
    return {"t": t, "in": 64 * len(ids) + 5, "out": 9, "hash_ids": ids}


def agent(t, *requests):
    return {"t": t, "type": "subagent", "requests": requests}


@pytest.mark.parametrize("options", [["--block-tokens=16", "--reuse=prefix"], []])
def test_a_block_hashed_alone_hits_only_behind_the_same_blocks(simulate, options):
    result, said = simulate(SAMPLES / "unchained-ids.jsonl", "--capacity=100", *options)
    assert result["usable_token_hit_rate"] == 1 / 9
    assert "Qwen-Bailian" in said and "aren't chained" in said and "in seconds" in said


def test_hits_are_the_longest_prefix_seen_before(read):
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(3), k=rng.randint(1, 6))) for _ in range(200)]
    prefixes = [prompt[:end] for prompt in prompts for end in range(1, len(prompt) + 1)]
    trace = read(lines(*({"hash_ids": prompt} for prompt in prompts)))
    assert replay(trace, Case("lru", 10_000))["hits"] == len(prefixes) - len(set(prefixes))


def test_the_block_size_and_time_unit_come_from_the_rows(simulate):
    path = SAMPLES / "seconds-and-small-blocks.jsonl"
    result, said = simulate(path, "--capacity=1GiB")
    assert (result["capacity"], round(result["modelled_ttft_p95_ms"])) == (512, 215)
    assert "blocks of 16 tokens" in said and "in seconds" in said and "--time-unit" in said

    result, said = simulate(path, "--capacity=1GiB", "--block-tokens=512", "--time-unit=ms")
    assert (result["capacity"], round(result["modelled_ttft_p95_ms"])) == (16, 3865)
    assert "though the prompts' lengths fit 16" in said


@pytest.mark.parametrize(
    ("lengths", "size"),
    [([1100, 1030], 512), ([48, 33], 16), ([200, 255], 64), ([300, 300], 100), ([9, 9000], 512)],
)
def test_block_sizes(read, lengths, size):
    rows = ({"hash_ids": [1, 2, 3], "input_length": length} for length in lengths)
    assert read(lines(*rows)).block_tokens == size


@pytest.mark.parametrize(
    ("times", "unit", "gap"),
    [
        ((0, 3), None, 0.003),
        ((0, 3), "s", 3),
        ((0, 3000), "us", 0.003),
        (("5.633.898", "5.633.901,0"), "s", 3),
        ((0.5, 2000.5), None, 2),
        ((1_700_000_000, 1_700_000_003), None, 3),
        ((1_700_000_000_000, 1_700_000_003_000), None, 3),
        ((1_700_000_000 * 10**9, 1_700_000_003 * 10**9), None, 3),
        (("2026-01-31T12:00:00", "2026-01-31T13:00:03+01:00"), None, 3),
    ],
)
def test_time_units(read, times, unit, gap):
    trace = read(lines(*({"hash_ids": [1], "timestamp": time} for time in times)), time_unit=unit)
    assert trace.calls[1].time - trace.calls[0].time == pytest.approx(gap)


def test_a_conversation(simulate):
    result, said = simulate(SAMPLES / "conversation.json", "--capacity=10")
    assert (result["requests"], result["accesses"], result["usable_token_hits"]) == (2, 5, 128)
    assert "blocks of 64 tokens" in said


@pytest.mark.parametrize("times", [(0, 5, 1), (10, 15, 16)], ids=["relative", "absolute"])
def test_sub_agents_share_their_parents_ids_and_clock(read, times):
    first, inner, innermost = times
    delegated = agent(10, turn(first, 1, 7), agent(inner, turn(innermost, 1, 7, 8)))
    trace = read(json.dumps(conversation(turn(0, 1, 2), delegated, turn(12, 1, 2, 3))))
    assert [(call.time, call.chain) for call in trace.calls] == [(0, 2), (10, 2), (12, 3), (16, 3)]
    assert replay(trace, Case("lru", 9))["hits"] == 1 + 2 + 2


@pytest.mark.parametrize(("scope", "footprint"), [("local", 12), ("global", 3)])
def test_a_folder_is_interleaved_from_a_seed(tmp_path, scope, footprint):
    for index in range(4):
        turns = turn(0, 1), turn(50, 1, 2), turn(100, 1, 2, 3)
        content = json.dumps(conversation(*turns, hash_id_scope=scope), indent=1)
        (tmp_path / f"{index}.json").write_text(content)
    (tmp_path / "README.md").write_text("# Traces")
    (tmp_path / "._0.json").write_bytes(b"\0\5\26\7")
    trace = read_trace(tmp_path, seed=1)
    assert trace == read_trace(tmp_path, seed=1) != read_trace(tmp_path, seed=2)
    assert (trace.accesses, trace.footprint) == (24, footprint)
    starts, seconds, ends = ([c.time for c in trace.calls if c.chain == n] for n in (1, 2, 3))
    assert seconds == pytest.approx([start + 50 for start in starts]) and max(starts) < min(ends)
    assert "README.md" in str(trace.notes)

    (tmp_path / "stats.json").write_text('{"id": 1}')
    with pytest.raises(ValueError, match=r"stats\.json: line 1: .* needs a list under requests"):
        read_trace(tmp_path)


def test_the_published_conversations_keep_every_access(reference_dir):
    folder = reference_dir / "data/weka"
    prompts = [
        [request["hash_ids"] for request in json.loads(path.read_text())["requests"]]
        for path in folder.iterdir()
    ]
    trace = read_trace(folder)
    assert trace.accesses == sum(len(ids) for each in prompts for ids in each)
    assert trace.footprint == sum(len(set().union(*each)) for each in prompts)


@pytest.mark.parametrize("name", ["one-id-a-line.txt", "key-in-lbn.csv", "commented-header.csv"])
def test_libcachesim_files(simulate, name):
    result, said = simulate(SAMPLES / name, "--capacity=2")
    assert (result["accesses"], result["hits"]) == (3, 1)
    assert said.startswith("Read as libCacheSim's")


BINARY = oracle_general((5, 77, 512, 3), (5, 78, 90, -1), (6, 9, 0, -1), (7, 77, 512, 2**63 - 1))
SAME_ACCESSES = {
    "oracleGeneral": (BINARY, {}),
    "zstd": (pyarrow.compress(BINARY, "zstd", asbytes=True), {}),
    "without an oracle": (
        oracle_general(*((0, key, 1, 0) for key in (77, 78, 77))),
        {"trace_format": "oracle-general"},
    ),
    "utf-32": ("77\n78\n77\n".encode("utf-32-le"), {}),
    "a heading": ("# Day one\r\nblock\r\n77\r\n\r\n78\r\n77", {}),
    "a named column": ("id,Block No\n1,77\n2,78\n3,77\n", {"key_column": "block no"}),
    "a numbered column": ("0,77,9\n1,78,9\n2,77,9\n", {"key_column": "2"}),
    "a number and a header": ("at;blk\n0;77\n1;78\n2;77\n", {"key_column": "2"}),
    "titles": ("Day one\nat,blk\ns,-\n0,77.0\n#N/A,78.0\n2,77.0\n", {"key_column": "2"}),
    "spaces": ("0 77 9\n1  78 9\n2 77 9\n", {"key_column": "2"}),
    "a list by another name": (
        lines({"blocks": [77, 78]}, {"blocks": [77]}),
        {"key_column": "blocks"},
    ),
    "comments": ("key\n77\n# Day two\n78\n77\n", {}),
}


@pytest.mark.parametrize("form", SAME_ACCESSES)
def test_other_forms_of_the_same_accesses(read, form):
    content, options = SAME_ACCESSES[form]
    trace = read(content, **options)
    assert (keys(trace), trace.footprint) == ([77, 78, 77], 2)


def test_sizes_count_only_in_our_own_format(read):
    content = (SAMPLES / "key-in-lbn.csv").read_text()
    assert read(content, trace_format="accesses").footprint == 2 * 4096


@pytest.mark.parametrize(
    "content",
    [
        "key,size\n77,1\n78,1\n77,1\nTotal,3\n",
        "timestamp,key\n0,77\n1,78\n2,77\n\nGrand total:,\n",
        "op,time,lbn\nr,0,77\nr,1,78\nr,2,77\n,TOTAL,232\n",
        "77\n78\n77\nTotal\n",
    ],
)
def test_a_total_is_left_out_and_named(read, content):
    trace = read(content)
    assert keys(trace) == [77, 78, 77]
    assert "total" in str(trace.notes).lower()


def test_a_word_that_may_be_a_key_stays_and_is_named(read):
    assert keys(read("3a\n1f\n3a\n12\n34\n")) == ["3a", "1f", "3a", 12, 34]
    assert keys(read("key\ntotal\nx\ntotal\n")) == ["total", "x", "total"]
    assert "'Gesamt' is read as a key" in str(read("key\n7\n8\n7\nGesamt\n").notes)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"id": "a", "turns": [{"t": 0}]}', {}, "list under 'turns'"),
        ('{"id": "a", "trace": {"t": 0}}', {}, "a single access, to 'a'"),
        ("0,77,9\n1,78,9\n", {}, "name the keys' column with --key-column"),
        ("0,77\n1\n", {"key_column": "2"}, "line 2: column 2 is missing"),
        ('{"key": 1}', {"key_column": "lbn"}, "no column 'lbn': it has key"),
        ("Some notes on the trace\n", {}, "neither a JSON object nor a CSV header"),
        ("7\n" * 3000 + "7 8\n", {}, "line 3001: '7 8' isn't one id"),
        (BINARY[:-1], {}, "record 4 is cut short"),
        (bytes(8) + bytes(range(256)), {}, "this is binary"),
        (BINARY, {"key_column": "1"}, "--key-column doesn't apply"),
        ("key\n1\n", {"trace_format": "mooncake"}, "line 2: hash_ids is missing"),
        (
            lines(conversation(turn(0, 1), agent(1, turn(0, 1), {"t": 1}))),
            {},
            r"requests\[1\]\.requests\[1\]: hash_ids is missing",
        ),
        (
            lines(conversation(turn(0, 1)), conversation(turn(0, 1), block_size=16)),
            {},
            "line 2: its block_size is 16",
        ),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_what_is_unclear_is_refused(read, content, options, message):
    with pytest.raises(ValueError, match=f"trace: .*{message}"):
        read(content, **options)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_past_the_limit_is_refused(read, monkeypatch, pack):
    monkeypatch.setattr(text, "_LARGEST_FILE", 1024)
    with pytest.raises(ValueError, match="over 1 KiB"):
        read(pack(b"7\n" * 600))


def test_the_table_says_how_the_file_was_read_in_plain_text(tmp_path, capsys):
    (tmp_path / "\x1b[2J.txt").touch()
    (tmp_path / "a.json").write_bytes((SAMPLES / "conversation.json").read_bytes())
    assert main(["simulate", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Read as agents' conversations") and r"\x1b[2J.txt" in printed
