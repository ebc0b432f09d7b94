import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from affix.cluster.api.auth import read_keys
from affix.policies.costs import Costs
from affix.utils.records import csv_rows, read_records, read_text
from affix.utils.tables import aligned, table
from affix.utils.text import decode_text

READERS = [{}, {"xml": True}]
LINE = '{"question": "Plain words?"}\n'


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\x1b\ufeff")))
def test_utf_8_is_never_misread(text):
    for options in READERS:
        assert decode_text(text.encode(), **options) == text


@pytest.mark.parametrize(
    "text",
    ["£5", "BM é", "%PDF- é", "+ADw-b+AD4-", '<meta charset="koi8-r">é', "# coding: sjis\n\\"],
)
def test_utf_8_that_looks_like_something_else(text):
    assert [decode_text(text.encode(), **options) for options in READERS] == [text] * len(READERS)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
@pytest.mark.parametrize("lines", [0, 20_000])
def test_one_accent_at_the_end(tmp_path, encoding, lines):
    text = LINE * lines + "A café\n"
    (tmp_path / "data").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "data") == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(range(256)), "it is binary"),
        ((LINE + "a").encode("utf-16")[:-1], "line 2: byte 0x61 isn't valid UTF-16"),
        (gzip.compress(LINE.encode())[:-9], "damaged gzip file"),
        (b"PK\x03\x04", "this is a zip archive"),
        (b'{\n"a":\n}', r"line 1: not valid JSON \(Expecting value at line 3, column 1\)"),
        (b"[{}, {}, 7]", "line 1, item 3: expected a JSON object"),
    ],
    ids=["binary", "cut", "gzip", "zip", "json", "item"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(ValueError, match=f"data: {message}"):
        list(read_records(tmp_path / "data"))


def test_a_log_with_colours_is_text(tmp_path):
    (tmp_path / "data").write_text(text := "1 \x1b[31mLate\x1b[0m\n")
    assert read_text(tmp_path / "data") == text


def test_a_guessed_encoding_is_named(tmp_path, caplog):
    text = "Паром отходит от северного причала в семь сорок утра."
    (tmp_path / "data").write_text(text, "cp1251")
    assert read_text(tmp_path / "data") == text and "as cp1251" in caplog.text


CELLS = st.lists(st.text('ab ,;"\n\\é0.').map(str.strip), min_size=1, max_size=4)


@given(st.lists(CELLS, min_size=1), st.sampled_from(",;\t|"), st.booleans())
def test_csv_reads_as_it_was_written(rows, delimiter, quote_all):
    file, expected = io.StringIO(), []
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=int(quote_all))
    for row in rows:
        if any(row):
            expected.append((f"line {file.getvalue().count(chr(10)) + 1}", row))
        writer.writerow(row)
    assert list(csv_rows(file.getvalue(), delimiter)) == expected


def test_json_keeps_wide_ids_and_text_that_looks_like_a_date(tmp_path):
    rows = [{"id": 2**64 - 1, "text": "2024-01-02"}, {"id": "a", "more": {"b": 1}}]
    (tmp_path / "data").write_text("\n".join(map(json.dumps, rows)))
    assert [row for _, row in read_records(tmp_path / "data")] == rows


def test_a_cost_profile_reads_like_any_record(tmp_path):
    path = tmp_path / "costs.json"
    saved = '// Measured.\r\n{"format": "affix-costs", "version": 1, "source": "Zoë\'s GPU"}'
    path.write_bytes(saved.encode("cp1252"))
    assert Costs.load(path) == Costs(source="Zoë's GPU")
    path.write_text("")
    with pytest.raises(ValueError, match=r"costs\.json: not a cost profile"):
        Costs.load(path)


def test_a_keys_file_in_a_code_page_is_refused_unquoted_and_untouched(tmp_path):
    saved = "SECRET-1: ada\nSECRET-2: Zoë Café\n".encode("cp1252")
    (tmp_path / "keys").write_bytes(saved)
    with pytest.raises(ValueError, match=r"keys, line 2: not UTF-8 .* save it as UTF-8$") as raised:
        read_keys(tmp_path / "keys")
    assert "SECRET" not in str(raised.value)
    assert (tmp_path / "keys").read_bytes() == saved


def test_cells_stay_text(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    names = ["007", "1e5", "[red]:cat:", "a\x1b[2J\n", "東京", "long " * 99]
    assert table([{"N": 1, "NAME": name} for name in names], "").split("\n") == [
        "N  NAME",
        "1  007",
        "1  1e5",
        "1  [red]:cat:",
        r"1  a\x1b[2J\n",
        "1  東京",
        "1 " + " long" * 99,
    ]


def test_columns_line_up():
    assert aligned([["東京", 1], ["a", 100]], labels=1) == "東京    1\na     100"
    assert aligned([["a", 1, 2]], labels=1, widths=[3, 2, 2]) == "a     1   2"
