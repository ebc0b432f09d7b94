import codecs
import pickle

import pytest

from affix.pml import PMLError, load_schema, parse_prompt, parse_schema, to_pml
from affix.pml.markup import MAX_CHARACTERS, MAX_DEPTH, MAX_TAGS
from affix.pml.prompts import Import, NewText
from affix.pml.tree import Param, Run
from support.tiny_models import FIXTURES

SAMPLES = sorted((FIXTURES / "pml").glob("*.xml"))


def schema(body):
    return parse_schema(f'<schema name="s">{body}</schema>')


def test_bare_operators_are_text():
    system, clamp, page = load_schema(FIXTURES / "pml/bare-operators.xml").children
    assert system.children == (Run(("You review code for R&D.",)),)
    assert clamp.children[0].pieces[0].split("\n") == [
        "def clamp(x, lo, hi):",
        "    if x<lo or lo <= hi < x:",
        "        return min(max(x, lo), hi) & 0xFF",
        "    return x",
    ]
    assert page.children == (Run(("<p>Fish & chips<br></p> std::vector<int>",)),)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_however_a_file_is_saved(path, newline, encoding):
    saved = path.read_text("utf-8").replace("\n", newline).encode(encoding)
    assert parse_schema(saved) == load_schema(path)


def test_a_legacy_encoding_must_be_declared():
    text = '<schema name="s">\nSeñora €</schema>'
    declared = '<?xml version="1.0" encoding="windows-1252"?>' + text
    assert parse_schema(declared.encode("cp1252")) == parse_schema(text)
    assert parse_schema(declared.encode()) == parse_schema(text)
    with pytest.raises(PMLError, match="line 2, column 3: byte 0xF1 isn't valid UTF-8"):
        parse_schema(text.encode("cp1252"))


@pytest.mark.parametrize(
    ("encoding", "body"),
    [("iso-8859-15", "5 €"), ("koi8-r", "я"), ("shift_jis", "東 C:\\~"), ("iso-2022-jp", "東")],
)
def test_the_declared_encoding_is_the_one_read(encoding, body):
    declared = f'<?xml version="1.0" encoding="{encoding}"?><schema name="s">{body}</schema>'
    assert parse_schema(declared.encode(encoding)) == schema(body)


@pytest.mark.parametrize(
    ("body", "pieces"),
    [
        ("first\n    second\n      third\n  ", ["first\nsecond\n  third"]),
        ("\n\ta\n\n\t\tb\n", ["a\n\n\tb"]),
        ("a<!-- <module> -->b", ["ab"]),
        ("<![CDATA[<module> &amp;]]>", ["<module> &amp;"]),
        ("&lt;&#65;&#x42; &nbsp; &#xD800; &", ["<AB &nbsp; &#xD800; &"]),
        ("&#32;kept&#10;", [" kept\n"]),
        ("<!DOCTYPE html> <?php <users> a<user and", ["<!DOCTYPE html> <?php <users> a<user and"]),
        ('\n  <param name="p" len="2"/> a\n    b ', [Param("p", 2), " a\n  b"]),
        ("<parameter name='p' length='2' scaffold='a>b'></parameter>", [Param("p", 2, "a>b")]),
    ],
)
def test_runs_of_text(body, pieces):
    assert schema(body).children == (Run(tuple(pieces)),)


def test_private_modules_keep_theirs_private_unless_told():
    [outer] = schema(
        '<module name="a" cache="false"><module name="a"/><module name="b" cache="true"/></module>'
    ).children
    assert [module.cache for module in (outer, *outer.children)] == [False, False, True]


@pytest.mark.parametrize(
    ("body", "place", "cause"),
    [
        ('<module name="a">', (2, 18), "the <module> at line 2, column 1 is still open"),
        ('<module name="a"/>\n <user><module name="a"/></user>', (3, 8), "duplicate module 'a'"),
        ("<module>x</module>", (2, 1), "needs name="),
        ('<module nmae="a"/>', (2, 1), "did you mean 'name'"),
        ("<module name=a>x</module>", (2, 9), "malformed <module>"),
        ("<module name=“a”>x</module>", (2, 9), "straight quotes"),
        ('<module name="a" name="b"/>', (2, 18), "given twice"),
        ('<module name="a b"/>', (2, 1), "isn't a valid name"),
        ('<module name="user"/>', (2, 1), "can't be named 'user'"),
        ('<module name="a" cache="no"/>', (2, 1), "cache must be"),
        ('<module name="a" src="notes.txt"/>', (2, 1), "the server opens no files"),
        ('<param name="p" len="0"/>', (2, 1), "whole number"),
        ('<param name="p" len="99999999"/>', (2, 1), "reserve more than"),
        ('<param name="p" len="2">x</param>', (2, 1), "can't hold anything"),
        ("<union>text</union>", (2, 1), "holds only modules"),
        ('<union scaffold="osl"><module name="oslo"/></union>', (2, 1), "did you mean 'oslo'"),
        ('<scaffold name="s">text</scaffold>', (2, 1), "holds only modules"),
        ("<generate/>", (2, 1), "can't be inside a schema"),
        ("a <!-- b", (2, 3), "never closed"),
        ("a\0", (2, 2), "isn't text"),
        ("<user>" * MAX_DEPTH, (2, 6 * (MAX_DEPTH - 1) + 1), "nest deeper"),
        pytest.param("<user/>" * MAX_TAGS, (2, 7 * (MAX_TAGS - 1) + 1), "more tags", id="tags"),
    ],
)
def test_schema_errors_give_their_place(body, place, cause):
    with pytest.raises(PMLError, match=cause) as caught:
        schema("\n" + body)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.line, error.column) == place
    assert str(error).startswith(f"line {place[0]}, column {place[1]}: ")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "found nothing"),
        ('<prompt schema="s"/>', "expected <schema"),
        ("<schema/>", "needs name="),
        ('<schema name="s"/> more', "only comments may follow"),
        ('<!DOCTYPE s [<!ENTITY a "b">]><schema name="s">&a;</schema>', "DTDs"),
        pytest.param(" " * (MAX_CHARACTERS + 1), "longer than the limit", id="long"),
    ],
)
def test_not_a_schema(source, cause):
    with pytest.raises(PMLError, match=cause):
        parse_schema(source)


def test_a_given_name_overrides_the_file():
    assert parse_schema("<schema/>", "b") == parse_schema('<schema name="a"/>', "b")
    with pytest.raises(PMLError, match="isn't a valid name"):
        parse_schema("<schema/>", "../b")


def test_src_is_read_beside_the_schema_and_stays_text(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.txt").write_bytes(codecs.BOM_UTF8 + b"if a:\r\n  <user>&amp;\r\n")
    path = tmp_path / "s.xml"
    path.write_text('<schema name="s">\n<module name="a" src="docs/a.txt"/></schema>')
    loaded = load_schema(path)
    assert loaded.children[0].children == (Run(("if a:\n  <user>&amp;",)),)
    assert parse_schema(to_pml(loaded)) == loaded
    (tmp_path / "docs/a.txt").unlink()
    with pytest.raises(PMLError, match=r"line 2, column 1: can't read src='docs/a\.txt': No such"):
        load_schema(path)


def test_a_prompt():
    prompt = parse_prompt(
        '<prompt schema="s"><a.b x=" 1 &lt; 2\n"><c/></a.b> Is x<y & y>z? <user>Hi</user></prompt>'
    )
    assert prompt.schema == "s"
    assert prompt.items == (
        Import("a.b", {"x": " 1 < 2\n"}, (Import("c"),)),
        NewText("Is x<y & y>z?"),
        NewText("Hi", "user"),
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("<generate/><generate/>", "only one"),
        ("<a>text</a>", "may hold only imports"),
        ("<a days=3/>", "malformed <a>"),
        ("vector<int>", "<int> at line 1, column 26 is still open"),
    ],
)
def test_prompt_errors(body, cause):
    with pytest.raises(PMLError, match=cause):
        parse_prompt(f'<prompt schema="s">{body}</prompt>')
