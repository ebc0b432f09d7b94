"""Stop strings count in an answer's text, and not in the reasoning before it."""

from dataclasses import replace

import pytest

from affix.engine.requests.request import Resume
from affix.engine.text.tokenizer import TextStream
from support.engines import empty_engine, request, text
from support.prompts import builder

TAGS = {"stop_after": ("</think>",), "stop_after_opener": "<think>"}


@pytest.mark.parametrize(
    ("tags", "kept", "dropped"),
    [
        (TAGS, "\n<think>It is\nso.</think>\n\nSalt", " is there"),
        (TAGS, "<think></think> Salt", "\nthere"),
        (TAGS, "It", " is </think> so"),
        (TAGS, "So <think>", " is </think> so"),
        (TAGS, "", "\n<thi"),
        (TAGS, "<think>It is never closed</thi", ""),
        (TAGS, "<think>It is all</think>\n", ""),
        ({"stop_after": ("</think>",)}, "It is so.</think>\nSalt </think>", " is there"),
        ({"stop_after": ("<|im_start|>",)}, "It is so.<|im_start|>Salt", " is there"),
    ],
)
@pytest.mark.parametrize("skip", [False, True])
def test_where_the_text_stops(tags, kept, dropped, skip):
    tokenizer = builder("smollm").tokenizer
    stream = TextStream(tokenizer, stop=[" is", "\n"], skip_special_tokens=skip, **tags)
    pieces = [*map(stream.push, tokenizer.backend.encode(kept + dropped).ids), stream.finish()]
    assert "".join(pieces) == (kept.replace("<|im_start|>", "") if skip else kept)
    assert stream.stopped == bool(dropped)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("llama", {"speculative_tokens": 4}), ("llada", {})]
)
def test_an_engine_stops_there_from_wherever_it_resumes(family, options):
    engine = empty_engine(family, **options)
    asked = request(text(1, 20), max_tokens=96, temperature=1.0)
    free = engine.generate(asked).text
    stop = next(each for each in free if each.isalnum() and free.count(each) > 1)
    asked = replace(asked, sampling=replace(asked.sampling, stop=(stop,), stop_after=(stop,)))

    whole = engine.generate(asked)

    assert whole.text == free[: free.index(stop, free.index(stop) + 1)]
    for sent in range(1, len(whole.tokens), 20):
        resume = Resume(tuple(whole.tokens[:sent]), whole.report.anchors)
        rest = engine.generate(replace(asked, resume=resume))
        assert (rest.tokens, rest.finish_reason) == (whole.tokens[sent:], "stop")
        assert whole.text.endswith(rest.text)
