"""Unknown tags are text, and those that look like a typo get a warning."""

import pytest

from affix.pml import parse_schema


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("<parm/>", ["param"]),
        ('<Module name="a">x</Module>', ["module"]),
        ("<unoin></unoin> <sytem>", ["union", "system"]),
        ("<div><b>x</b> <model> if a <parm and b", []),
        ("&lt;parm/> <![CDATA[<parm/>]]> <!-- <parm/> -->", []),
    ],
)
def test_each_near_miss_is_named_once(text, meant):
    warnings = parse_schema(f'<schema name="s">\n{text}</schema>').warnings
    assert [str(each).rpartition(" ")[2] for each in warnings] == [f"<{tag}>?" for tag in meant]
    assert all(each.place.line == 2 for each in warnings)


def test_warnings_and_places_are_no_part_of_a_schemas_meaning():
    warned = parse_schema('<schema name="s"><module name="m"><parm/></module></schema>')
    escaped = parse_schema('\n<schema name="s">\n<module name="m">&lt;parm/></module></schema>')
    assert warned.warnings and not escaped.warnings
    assert (warned, warned.digest) == (escaped, escaped.digest)
