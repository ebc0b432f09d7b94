import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from affix.policies import Entry
from affix.policies.recording import RecordedSpan, TraceWriter
from affix.policies.simulator import Case, generate, read_trace, replay
from affix.policies.simulator.generators import GENERATORS
from affix.policies.simulator.trace import TraceRequest

ROWS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 1500, "input_length": 1024, "output_length": 7, "hash_ids": [0, 3]},
]
CALLS = [
    TraceRequest(0.0, (Entry(0, 1, 512), Entry(1, 1, 512, 0), Entry(2, 1, 76, 1)), 3, 0, 5),
    TraceRequest(1.5, (Entry(0, 1, 512), Entry(3, 1, 512, 0)), 2, 0, 7),
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'timestamp,input_length,output_length,hash_ids\n0,1100,5,"[0, 1, 2]"\n1500,1024,7,"[0, 3]"\n'
SPREADSHEET = (
    "sep=;\r\nMy trace\r\n\r\nTimestamp;Input Length;Output Length;Hash IDs;\r\n"
    "0;1 100;5;0 1 2;\r\n;;;;\r\n1500,0;1024.0;7;0|3;\r\n"
)


def parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path)

    return read


FORMS = {
    "jsonl": JSONL,
    "windows": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": JSONL.encode("utf-16"),
    "array": json.dumps(ROWS, indent=2),
    "gzip": gzip.compress(JSONL.encode()),
    "csv": CSV,
    "spreadsheet": SPREADSHEET,
    "parquet": parquet(ROWS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_trace_reads_the_same(read, form):
    assert read(FORMS[form]).calls == CALLS


def test_ids_in_any_code_page_stay_distinct(read):
    trace = read("key\n東京\n、\n東京\n".encode("shift_jis"))
    assert (trace.accesses, trace.footprint) == (3, 2)


def test_rows_of_accesses_group_into_requests(read):
    trace = read("request,key,size,parent,group\n1,a,,,\n1,b,,a,\n1,doc,3,,u\n2,007,,,\n,7,,,\n")
    first = (Entry("a", 1, 512), Entry("b", 1, 512, "a"), Entry("doc", 3, 1536, None, "u"))
    assert trace.calls == [
        TraceRequest(None, first, chain=2),
        TraceRequest(None, (Entry("007", 1, 512),)),
        TraceRequest(None, (Entry(7, 1, 512),)),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSONL + '\n{"hash_ids": [1,\n' + JSONL, "line 4: not valid JSON"),
        (JSONL + '{"timestamp": 9}', "line 3: hash_ids is missing"),
        (JSONL + '{"hash_ids": [[1]]}', "line 3: hash_ids must hold whole numbers or strings"),
        (JSONL + '{"hash_ids": 4}', "line 3: hash_ids must be a list"),
        (JSONL + '{"hash_ids": [], "input_length": -1}', "line 3: input_length must be"),
        (JSONL + '{"hash_ids": [], "timestamp": NaN}', "line 3: timestamp must be"),
        (JSONL + '{"hash_ids": [1]}', "line 3: either every request has a timestamp or none"),
        (JSONL + "17", "line 3: expected a JSON object"),
        (CSV + "\n9,1.100,1,4\n", "line 5: input_length '1.100' is ambiguous"),
        (CSV + "9,1,1,[4, 5]\n", "line 4: 5 cells under 4 columns"),
        (CSV + '9,1,1,"[4\n', "line 4: not valid CSV"),
        ("key\n1.23457E+17\n", "line 2: .*shortened the ids"),
        ("key,size\na,0\n", "line 2: size must be a whole number of at least 1"),
        ("a,b\n1,2\n", "line 1: neither a JSON object nor a CSV header"),
        ('{"format": "affix-trace", "version": 2}', "line 1: its version is 2"),
        (parquet([*ROWS, {"timestamp": 9}]), "row 3: hash_ids is missing"),
        (parquet(ROWS)[:-20], "damaged Parquet file"),
        ("\n", "no requests"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "binary",
)
def test_a_bad_row_is_reported_with_its_line(read, content, message):
    with pytest.raises(ValueError, match=f"trace: .*{message}"):
        read(content)


def test_a_recording_round_trips_without_its_keys(tmp_path):
    path = tmp_path / "recorded.jsonl"
    for start in 0, 100:
        writer = TraceWriter(path, page_size=16, pages=50, kv_bytes_per_token=64)
        # In order of finishing. The one at 0.5 s comes while the span is being computed.
        for arrived in 5, 0.5, 0:
            writer.record(
                arrived=start + arrived,
                admitted=start + arrived,
                first_token=start + arrived + 1,
                finished=start + arrived + 2,
                spans=[RecordedSpan(b"secret", 110, 100, "secret union")],
                prefix=[b"page"],
                prompt_tokens=120,
                output_tokens=3,
            )
        writer.close()
    assert "secret" not in path.read_text() and b"secret".hex() not in path.read_text()
    trace = read_trace(path)
    assert [call.time for call in trace.calls] == [0, 0.5, 5, 100, 100.5, 105]
    assert [entry.size for entry in trace.calls[0].entries] == [1, 7]
    result = replay(trace, Case("lru", trace.recording.pages, admission="engine"))
    assert (result["tokens"], result["usable_token_hits"]) == (6 * 120, 2 * 116)


def test_a_recording_replays_on_the_replicas_that_served_it(tmp_path):
    writer = TraceWriter(tmp_path / "trace", page_size=16, pages=50, kv_bytes_per_token=64)
    for step, replica in enumerate("abb"):
        times = dict.fromkeys(("arrived", "admitted", "first_token", "finished"), step)
        writer.record(**times, prefix=[b"page"], prompt_tokens=17, replica=replica)
    writer.close()
    trace = read_trace(tmp_path / "trace")
    cases = [
        Case("lru", 50, replicas=trace.replicas, routing=name) for name in ("recorded", "prefix")
    ]
    assert [replay(trace, case)["hits"] for case in cases] == [1, 2]


def test_a_recording_replays_in_the_order_of_admission(tmp_path):
    writer = TraceWriter(tmp_path / "trace", page_size=16, pages=1, kv_bytes_per_token=64)
    # The request for b waits, so the second for a overtakes it and finds its span.
    for key, arrived, admitted in (b"a", 0, 0), (b"b", 1, 3), (b"a", 2, 2):
        times = {"admitted": admitted, "first_token": admitted + 0.1, "finished": admitted + 0.2}
        writer.record(arrived=arrived, **times, spans=[RecordedSpan(key, 16, 16)], prompt_tokens=16)
    writer.close()
    trace = read_trace(str(tmp_path / "trace"))
    cases = [Case("lru", 1, admission=admission) for admission in ("classic", "engine")]
    assert [replay(trace, case)["hits"] for case in cases] == [0, 1]


@pytest.mark.parametrize(
    ("lead_in", "host", "hits"), [(None, 0, 2), ((b"lead", 32), 0, 1), ((b"lead", 32), 9, 1)]
)
def test_a_lead_in_takes_room_only_while_a_span_is_computed(tmp_path, lead_in, host, hits):
    writer = TraceWriter(tmp_path / "trace", page_size=16, pages=4, kv_bytes_per_token=64)
    for step, key in enumerate((b"a", b"b", b"a", b"b")):
        times = {"arrived": step, "admitted": step, "first_token": step, "finished": step + 0.5}
        writer.record(**times, spans=[RecordedSpan(key, 16, 16, lead_in=lead_in)], prompt_tokens=17)
    writer.close()
    result = replay(read_trace(tmp_path / "trace"), Case("lru", 4, host, admission="engine"))
    assert (result["tokens"], result["device_token_hit_rate"]) == (68, hits * 16 / 68)


def test_a_recording_opens_after_the_clock_was_set_back(tmp_path):
    writer = TraceWriter(tmp_path / "trace", page_size=16, pages=1, kv_bytes_per_token=64)
    writer.record(arrived=10, admitted=11, first_token=5, finished=12)
    writer.close()
    assert read_trace(tmp_path / "trace").calls[0].measured == (1, 1, 2)


@pytest.mark.parametrize("name", GENERATORS)
def test_generators_are_seeded(name):
    assert generate(name, 50, seed=1) == generate(name, 50, seed=1) != generate(name, 50, seed=2)
    times = [call.time for call in generate(name, 200).calls]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("rag:docs=3", "no option 'docs'; it has documents"),
        ("rag:documents=0", "documents must be a positive whole number"),
        ("rag:documents=2", "can't draw 3 different documents"),
    ],
)
def test_bad_generator_options(spec, message):
    with pytest.raises(ValueError, match=message):
        generate(spec)
