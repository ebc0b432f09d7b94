import random
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affix.engine.errors import RequestError
from affix.pml import PMLError, Prompt, Schema, parse_prompt, parse_schema, to_pml
from affix.pml.prompts import Import, NewText
from affix.pml.tree import ROLES, Module, Param, Run, Scaffold, Turn, Union, run_of
from support.prompts import assert_in_order, builder, text_of
from support.tiny_models import FIXTURES

FRAGMENTS = [
    *"ab \t\n\r\0<>&\"'é白\xa0\u2028",
    "&amp;",
    "<user>",
    "</module>",
    "<!--",
    "]]>",
    "\n  ",
]
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
randoms = st.integers(0, 2**32).map(random.Random)


def any_text(draw):
    return "".join(draw.choices(FRAGMENTS, k=draw.randint(1, 6)))


def any_module(draw, depth):
    return Module(f"m.{draw.getrandbits(40)}", any_nodes(draw, depth - 1), draw.random() < 0.8)


def any_nodes(draw, depth):
    nodes = []
    for kind in draw.choices("rrtmmus" if depth else "r", k=draw.randint(0, 4)):
        if kind == "r" and not (nodes and isinstance(nodes[-1], Run)):
            param = Param("p", 3, draw.choice(["", any_text(draw)]))
            nodes.append(run_of(draw.choices([any_text(draw), any_text(draw), param], k=2)))
        elif kind == "t":
            nodes.append(Turn(draw.choice(ROLES), any_nodes(draw, depth - 1)))
        elif kind == "m":
            nodes.append(any_module(draw, depth))
        elif kind in "us":
            members = tuple(any_module(draw, depth) for _ in range(draw.randint(1, 3)))
            union = Union(members, draw.choice([None, members[0].name]))
            nodes.append(union if kind == "u" else Scaffold(members[0].name, members))
    return tuple(nodes)


def any_imports(draw, nodes, argument):
    """Imports, and the runs that they should give with `argument` for every parameter."""
    imports, runs, arguments = [], [], {}
    for node in nodes:
        if isinstance(node, Run):
            runs.append("".join(p if isinstance(p, str) else argument for p in node.pieces))
            arguments |= {p.name: argument for p in node.pieces if isinstance(p, Param)}
        elif isinstance(node, Turn | Scaffold):
            more = any_imports(draw, node.children, argument)
            imports, runs, arguments = imports + more[0], runs + more[1], arguments | more[2]
        elif draw.random() < 0.7:
            module = draw.choice(node.members) if isinstance(node, Union) else node
            children, inner, given = any_imports(draw, module.children, argument)
            imports.append(Import(module.name, given, tuple(children)))
            runs += inner
    return imports, runs, arguments


def any_prompt(draw, schema, argument):
    imports, runs, arguments = any_imports(draw, schema.children, argument)
    draw.shuffle(imports)
    return Prompt("s", (*imports, NewText("new")), arguments), "\n".join(
        filter(None, [*runs, "new"])
    )


@seeded
@given(randoms)
def test_schemas_and_prompts_round_trip(draw):
    schema = Schema("s", any_nodes(draw, 3))
    assert parse_schema(to_pml(schema).encode()) == schema
    prompt, _ = any_prompt(draw, schema, any_text(draw))
    assert parse_prompt(to_pml(prompt)) == prompt


@seeded
@given(randoms, st.sampled_from(["", "x y"]))
def test_a_layout_is_its_runs_in_schema_order(draw, argument):
    schema = Schema("s", any_nodes(draw, 3))
    prompt, expected = any_prompt(draw, schema, argument)
    for positions in ("packed", "schema"):
        layout = builder("gpt2").pml(schema, prompt, positions=positions)
        assert text_of(builder("gpt2"), layout.prompt) == expected
        assert_in_order(layout, positions == "packed")


@seeded
@given(randoms, st.sampled_from(["", "x y"]))
def test_schema_positions_never_depend_on_the_prompt(draw, argument):
    prompts, schema = builder("smollm"), Schema("s", any_nodes(draw, 3))
    compiled = prompts.compile(schema)
    fixed = {
        (span.encoding, position - span.start - span.encoding.offset)
        for unit in compiled.units()
        for passage, spans in compiled.encoded(unit).slices.items()
        for span, position in zip(spans, compiled.positions.pieces[passage], strict=False)
        if span
    }
    prompt, _ = any_prompt(draw, schema, argument)
    layout, packed = (prompts.pml(schema, prompt, positions=p) for p in ("schema", "packed"))
    assert text_of(prompts, layout.prompt) == text_of(prompts, packed.prompt)
    assert {(span.encoding, span.shift) for span in layout.shared} <= fixed
    warmed = {span.encoding for span in prompts.schema_spans(schema)}
    assert {span.encoding for span in layout.shared} <= warmed


def mutate(draw, data):
    for _ in range(draw.randint(1, 3)):
        at, start = draw.randrange(len(data) + 1), draw.randrange(len(data) + 1)
        new = [b"", any_text(draw).encode(), draw.randbytes(1), data[start:][: draw.randrange(80)]]
        data = data[:at] + draw.choice(new) + data[at + draw.choice([0, 1, 20]) :]
    return data


@seeded
@given(randoms)
def test_mutants_give_a_result_or_a_clear_error(draw):
    schema = Schema("s", any_nodes(draw, 2))
    source, prompt = to_pml(schema).encode(), to_pml(any_prompt(draw, schema, "x")[0]).encode()
    for original in (source, source, (FIXTURES / "pml/long-spelling.xml").read_bytes()):
        with suppress(PMLError):
            mutant = parse_schema(mutate(draw, original))
            assert parse_schema(to_pml(mutant)) == mutant
            builder("dream").schema_spans(mutant)
        with suppress(PMLError, RequestError):
            assert_in_order(builder("dream").pml(schema, parse_prompt(mutate(draw, prompt))))


def calls_made(action):
    """Counts calls, Python's and C's, where a clock would be noisy."""
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        with suppress(PMLError):
            action()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize(
    "unit",
    ["<", "<user ", "<a b='", "&#", "&amp;", "<!---->", "\n  a", '<module name="m{}">a</module>'],
)
def test_ten_times_the_input_is_ten_times_the_work(unit):
    prompts = builder("dream")

    def work(count):
        body = "".join(unit.format(index) for index in range(count))
        imports = "".join(f"<m{index}/>" for index in range(count)) if "module" in unit else body

        def parse_and_lay_out():
            schema = parse_schema(f'<schema name="s">{body}</schema>')
            prompt = parse_prompt(f'<prompt schema="s">{imports}</prompt>')
            prompts.pml(schema, prompt, positions="schema")

        return calls_made(parse_and_lay_out)

    assert work(500) < 11 * work(50)
