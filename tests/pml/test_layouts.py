import pytest

from affix.engine.text.parts import Message, span_id
from affix.pml import PMLError, load_schema, parse_prompt, parse_schema
from support.prompts import assert_in_order, builder, reference, shown, text_of
from support.tiny_models import FIXTURES

TRIPS = """
<system>You plan trips.</system>
<user>
  <module name="plan">Plan for <param name="days" len="8"/>, please.</module>
  <union>
    <module name="oslo">Oslo has a long and narrow fjord.</module>
    <module name="lima">Lima is dry.<module name="food">Eat ceviche.</module></module>
  </union>
  <module name="budget">Spend little.</module>
</user>"""
SHOTS = """
<module name="shots"><user>1+1?</user><assistant>2</assistant></module>
<module name="more"><user>2+2?</user><assistant>4</assistant></module>"""


def schema(body):
    return parse_schema(f'<schema name="s">{body}</schema>')


def lay_out(body, prompt, model="smollm", **options):
    layout = builder(model).pml(
        schema(body), parse_prompt(f'<prompt schema="s">{prompt}</prompt>'), **options
    )
    assert_in_order(layout, packed=options.get("positions") != "schema" and model != "gpt2")
    return layout


def show(body, prompt, model="smollm", **options):
    """Shared text is in braces, `[role:` opens a ChatML turn, and `]` closes it."""
    layout = lay_out(body, prompt, model, **options)
    text = shown(builder(model), layout.prompt)
    text += "___" + shown(builder(model), layout.suffix) if layout.suffix else ""
    for role in ("system", "user", "assistant"):
        text = text.replace(f"<|im_start|>{role}\n", f"[{role}:")
    text = text.replace("<|im_end|>\n", "]")
    return text.partition("]")[2] if text.startswith("[system:You are a helpful") else text


def encoded_text(span, model="smollm"):
    return builder(model).tokenizer.decode(span.encoding.tokens[span.encoding.head :])


def places(layout):
    return {text_of(builder("smollm"), [span]): span.position for span in layout.shared}


@pytest.mark.parametrize("model", ["smollm", "llada", "dream", "first"])
@pytest.mark.parametrize("positions", ["packed", "schema"])
def test_the_long_spelling(model, positions):
    prompt = parse_prompt(
        '<prompt schema="garden"><intro><chatty/></intro><plot town=" B"><sun><notes/></sun></plot>'
        "<notes/>What should I plant?</prompt>"
    )
    plot = (
        "My plot is in B.\nIt faces south.\nThe soil is dry.\nSeñora Müller grows 白菜 next door."
    )
    turns = [("system", "Answer at length."), ("user", plot), ("assistant", "Understood.")]
    expected = reference(model).apply_chat_template(
        [{"role": r, "content": c} for r, c in [*turns, ("user", "What should I plant?")]],
        add_generation_prompt=True,
        tokenize=False,
    )
    garden = load_schema(FIXTURES / "pml/long-spelling.xml")
    layout = builder(model).pml(garden, prompt, positions=positions)
    assert text_of(builder(model), layout.prompt) == expected
    assert "at length" not in text_of(builder(model), layout.shared)
    assert_in_order(layout, positions == "packed")


@pytest.mark.parametrize(
    ("body", "prompt", "expected"),
    [
        (
            TRIPS,
            '<lima><food/></lima>Pack?<plan days="3 days"/>',
            "[system:{You plan trips.}][user:{Plan for }3 days{, please.}\n{Lima is dry.}\n"
            "{Eat ceviche.}\nPack?][assistant:",
        ),
        (TRIPS, "<plan/>", "[system:{You plan trips.}][user:{Plan for }{, please.}][assistant:"),
        ("a<system>b</system>c", "d", "[system:{a\nb}][user:{c}\nd][assistant:"),
        ('a<module name="m"><system>b</system></module>', "", "[user:{a}][assistant:"),
        ('a<module name="m"><system>b</system></module>', "<m/>", "[system:{a}\n{b}][assistant:"),
        ("<user>a</user><assistant>b</assistant>", "", "[user:{a}][assistant:{b}"),
        ("a", "<assistant>Well,</assistant>", "[user:{a}][assistant:Well,"),
        (
            SHOTS,
            "<more/><shots/>3?",
            "[user:{1+1?][assistant:2}][user:{2+2?][assistant:4}][user:3?][assistant:",
        ),
        (
            'a<module name="m"/><module name="n"><param name="p" len="1"/></module>',
            "<m/><n/>b",
            "[user:{a}\nb][assistant:",
        ),
        (
            '<module name="m" cache="false">a<param name="p" len="1"/></module>',
            '<m p="b"/>',
            "[user:ab][assistant:",
        ),
    ],
)
@pytest.mark.parametrize("positions", ["packed", "schema"])
def test_turns_and_spans(body, prompt, expected, positions):
    assert show(body, prompt, positions=positions) == expected


def test_a_module_left_out_closes_up_or_leaves_a_gap():
    body = '<module name="m">a<module name="n">b</module>c</module>'
    assert show(body, "<m/>") == "[user:{a\nc}][assistant:"
    assert show(body, "<m/>", positions="schema") == "[user:{a}{\nc}][assistant:"


def test_private_text_is_tokenized_as_in_a_chat():
    layout = lay_out('<module name="m" cache="false">One.</module>', "<m/>Two.", "first")
    assert layout == builder("first").chat([Message("user", "One.\nTwo.")])


def test_without_a_template_turns_are_plain_text():
    assert show(SHOTS, "<shots/>3?", "gpt2") == "{1+1?\n2}\n3?"
    assert show(SHOTS, "<shots/>3?", "modernbert") == "[CLS]{1+1?\n2}\n3?___[SEP]"


def test_a_module_is_the_same_span_as_its_text():
    [_, oslo] = lay_out(TRIPS, "<oslo/>").shared
    inline = builder("smollm").span("Oslo has a long and narrow fjord.")
    assert (oslo.span_id, oslo.encoding) == (inline.span_id, inline.encoding)


@pytest.mark.parametrize(
    ("model", "scaffold", "held"),
    [
        ("smollm", "", "   "),
        ("modernbert", "", "[UNK]" * 3),
        ("modernbert", "Oslo", "Oslo[UNK]"),
        ("smollm", "one two three four", "one two three"),
    ],
)
def test_placeholders_are_encoded_but_not_read(model, scaffold, held, caplog):
    body = f'<module name="m">a<parameter name="p" length="3" scaffold="{scaffold}"/>b</module>'
    before, after = lay_out(body, '<m p="x"/>', model).shared
    assert (before.encoding, before.span_id) == (after.encoding, after.span_id)
    assert encoded_text(before, model) == f"a{held}b" + "[SEP]" * (model == "modernbert")
    assert text_of(builder(model), [before, after]) == "ab"
    assert ("is cut to 3" in caplog.text) == ("four" in scaffold)


def test_a_stand_in_is_encoded_with_the_text_around_its_union():
    body = 'a<union scaffold="y"><module name="x">X</module><module name="y">Y</module></union>b'
    layout = lay_out(body, "<x/>")
    assert [encoded_text(span) for span in layout.shared] == ["a\nY\nb", "X", "a\nY\nb"]
    assert show(body, "<x/>") == "[user:{a}\n{X}\n{b}][assistant:"
    assert show(body, "") == "[user:{a}\n{b}][assistant:"


def test_unions_name_their_members_and_offer_the_others():
    layout = lay_out(TRIPS, "<lima><food/></lima>")
    (outside, lima, food), [oslo] = layout.shared, layout.alternatives
    assert oslo.span_id == span_id("Oslo has a long and narrow fjord.")
    assert lima.union == oslo.union is not None
    assert outside.union is food.union is None


def test_a_scaffold_is_used_when_all_its_modules_are():
    body = '<scaffold name="both"><module name="a">A</module><module name="b">B</module></scaffold>'
    [joint] = lay_out(body, "<b/><a/>").shared
    assert text_of(builder("smollm"), [joint]) == encoded_text(joint) == "A\nB"
    assert lay_out(body, '<scaffold name="both"/>') == lay_out(body, "<a/><b/>")
    assert lay_out(body, '<scaffold name="both"/><b/>') == lay_out(body, "<a/><b/>")
    assert [encoded_text(span) for span in lay_out(body, "<b/>").shared] == ["B"]
    spans = builder("smollm").schema_spans(schema(body))
    assert [encoded_text(span) for span in spans] == ["A", "B", "A\nB"]


def test_schema_positions_are_sums_of_lengths_whatever_is_imported():
    def length(text):
        return len(reference("smollm")(text)["input_ids"])

    prompts = ['<plan days="3"/><oslo/><budget/>Why?', "<lima><food/></lima>Why?", "<budget/>Why?"]
    layouts = [lay_out(TRIPS, prompt, positions="schema") for prompt in prompts]
    system = length("<|im_start|>system\n")
    turn = length("<|im_end|>\n<|im_start|>user\n")
    plan = system + length("You plan trips.") + turn
    # The first user module may be any of them, so each keeps room for the turn's markers.
    union = plan + length("Plan for ") + 8 + length(", please.") + turn
    food = union + length("Lima is dry.") + length("\n")
    longest = max(
        union + length("Oslo has a long and narrow fjord."), food + length("Eat ceviche.")
    )
    expected = {
        "You plan trips.": system,
        "Plan for ": plan,
        ", please.": plan + length("Plan for ") + 8,
        "Oslo has a long and narrow fjord.": union,
        "Lima is dry.": union,
        "Eat ceviche.": food,
        "Spend little.": longest + turn,
    }
    assert all(places(layout).items() <= expected.items() for layout in layouts)
    new_text = layouts[0].prompt[-1]
    assert new_text.position == expected["Spend little."] + length("Spend little.")
    assert layouts[1].prompt[-1] == new_text


def test_learned_positions_default_to_schema_positions_and_are_warmed_there():
    layout = lay_out(TRIPS, '<plan days="3"/><budget/>Why?', "gpt2")
    assert layout == lay_out(TRIPS, '<plan days="3"/><budget/>Why?', "gpt2", positions="schema")
    assert set(layout.shared) <= set(builder("gpt2").schema_spans(schema(TRIPS)))


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("Eat ceviche.", "Eat well.", 1),
        ("Lima is dry.", "Lima is damp.", 1),
        ("You plan trips.", "You plan tours.", 1),
        ('len="8"', 'len="9"', 1),
        ('"budget"', '"cost"', 0),
        ("Spend little.", "\n   Spend <!-- -->little.\n", 0),
    ],
)
def test_an_edit_changes_only_the_span_whose_text_it_changes(old, new, changed):
    before, after = (
        builder("smollm").schema_spans(schema(b)) for b in (TRIPS, TRIPS.replace(old, new))
    )
    pairs = list(zip(before, after, strict=True))
    assert [a.span_id != b.span_id for a, b in pairs] == [
        a.encoding != b.encoding for a, b in pairs
    ]
    assert sum(a.span_id != b.span_id for a, b in pairs) == changed


@pytest.mark.parametrize(
    ("prompt", "model", "expected"),
    [
        (
            "<more/>3?<generate/><shots/>",
            "dream",
            "[user:{2+2?][assistant:4}][user:3?][assistant:___][user:{1+1?][assistant:2}",
        ),
        ("3?<generate/>", "dream", "[user:3?][assistant:"),
        ("3?<assistant>a<generate/>b</assistant>", "dream", "[user:3?][assistant:a___b"),
        ("<user>a<generate/></user>", "dream", "[user:a"),
        ("a<generate/><more/><shots/>.", "modernbert", "[CLS]a___{1+1?\n2}\n{2+2?\n4}\n.[SEP]"),
    ],
)
def test_generate(prompt, model, expected):
    assert show(SHOTS, prompt, model) == expected


@pytest.mark.parametrize("model", ["smollm", "llada", "modernbert", "agent"])
def test_control_text_stays_text(model):
    tokenizer = builder(model).tokenizer
    evil = "x".join(tokenizer.decode([token]) for token in sorted(tokenizer.control_tokens)[-4:])

    def control_tokens(text):
        text = text.replace("<", "&lt;")
        param = f'<parameter name="p" length="99" scaffold="{text}"/>'
        private = f'<module name="n" cache="false">{text}</module>'
        body = f'{text}<module name="m">{text}{param}</module>{private}'
        layout = lay_out(body, f'<m p="{text}"/><n/>{text}', model)
        tokens = layout.tokens + [t for span in layout.shared for t in span.encoding.tokens]
        return [t for t in tokens if t in tokenizer.control_tokens and t != tokenizer.placeholder]

    assert control_tokens(evil) == control_tokens("harmless")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("\n <osol/>", "line 2, column 2: schema 's' has no module 'osol'; did you mean 'oslo'"),
        ("<usr/>", "did you mean 'user'"),
        ("<food/>", "import it nested, as <lima><food/></lima>"),
        ("<oslo/><lima/>", "'oslo' and 'lima' are in one union"),
        ("<plan/><plan/>", "imported twice"),
        ('<plan day="3"/>', "no parameter 'day'; did you mean 'days'"),
        (
            '<plan days="123456789"/>',
            "'days' is too long: it has 9 tokens, and its parameter reserves 8",
        ),
        ('<scaffold name="x"/>', "no scaffold 'x'"),
        ("<generate/>", "needs a diffusion model"),
    ],
)
def test_bad_prompts(prompt, cause):
    with pytest.raises(PMLError, match=cause):
        lay_out(TRIPS, prompt)


def test_other_refusals():
    with pytest.raises(PMLError, match='needs positions "packed"'):
        lay_out(SHOTS, "a<generate/>b", "dream", positions="schema")
    with pytest.raises(PMLError, match="the prompt is empty"):
        lay_out(SHOTS, "")
    with pytest.raises(PMLError, match="the model's context is 1,024"):
        lay_out('<param name="p" len="2000"/>', "", "gpt2")
