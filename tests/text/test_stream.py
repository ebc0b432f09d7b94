import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affix.engine.text.tokenizer import TextStream
from support.prompts import builder

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def streamed(tokenizer, tokens, **options):
    stream = TextStream(tokenizer, **options)
    return [*map(stream.push, tokens), stream.finish()], stream.stopped


@pytest.mark.parametrize("name", ["smollm", "modernbert", "dream", "first", "prepend"])
def test_characters_are_never_split(name):
    tokenizer, text = builder(name).tokenizer, "the Señora   grows 白菜 👩‍🌾.\n"
    pieces, _ = streamed(tokenizer, tokenizer.encode(text, dummy_prefix=True))
    assert "".join(pieces) == text
    assert sum(map(bool, pieces)) > 8


@pytest.mark.parametrize("skip", [False, True])
def test_any_tokens_give_what_decode_does(skip):
    tokenizer, draw = builder("dream").tokenizer, random.Random(0)
    for _ in range(200):
        tokens = draw.choices(range(310), k=12)  # The last ids have no token.
        pieces, _ = streamed(tokenizer, tokens, skip_special_tokens=skip)
        assert "".join(pieces) == tokenizer.decode(tokens, skip_special_tokens=skip)


def test_context_keeps_a_leading_space_and_completes_a_character():
    tokenizer = builder("first").tokenizer
    pieces, _ = streamed(tokenizer, tokenizer.encode(" the"), context=tokenizer.encode("in"))
    assert "".join(pieces) == " the"
    tokens = tokenizer.encode("a白")
    assert "".join(streamed(tokenizer, tokens[2:], context=tokens[:2])[0]) == "白"


@quick
@given(st.text("ab白", max_size=16), st.lists(st.text("ab白", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    tokenizer = builder("first").tokenizer
    pieces, stopped = streamed(tokenizer, tokenizer.encode(text), stop=stops)
    ends = [text.index(stop) + len(stop) for stop in stops if stop in text]
    seen = text[: min(ends, default=len(text))]
    expected = min((seen.partition(stop)[0] for stop in stops), key=len, default=seen)
    assert ("".join(pieces), stopped) == (expected, bool(ends))


def test_only_what_could_become_a_stop_string_is_held_back():
    tokenizer = builder("first").tokenizer
    pieces, _ = streamed(tokenizer, tokenizer.encode("xENyE"), stop=["END"])
    assert pieces == ["x", "", "", "ENy", "", "E"]
