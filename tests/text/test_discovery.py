import random
from itertools import count

import pytest

from affix.bench.serving.discovery import measure, read_library
from affix.engine.requests.layout import Layout, Private
from affix.engine.text.discovery import SpanFinder
from affix.engine.text.parts import Message, Part, span_id
from affix.policies.discovery.miner import MAX_TOKENS
from support.prompts import assert_in_order, builder

_fresh = count(1_000_000)


def noise(length, seed=None):
    seed = next(_fresh) if seed is None else seed
    return random.Random(seed).choices(range(100, 40_000), k=length)


def prose(words, seed):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("etaoinshr", k=4)) for _ in range(words))


DOCUMENT = noise(300, "document")


def send(finder, *pieces, scope="", known=0):
    """An integer is that many tokens that no other request has."""
    tokens = [t for piece in pieces for t in (noise(piece) if isinstance(piece, int) else piece)]
    layout = finder.rewrite(Layout.of_tokens(tokens), scope, known)
    assert layout.tokens == tokens
    assert_in_order(layout)
    return [(span.position, len(span)) for span in layout.shared]


def warmed(**options):
    finder = SpanFinder(builder("smollm"), **options)
    for offset in (5, 17, 40):
        send(finder, [offset] * offset, DOCUMENT, [offset + 50] * 9)
    return finder


def test_a_document_becomes_a_span_with_exact_ends_on_its_second_sighting():
    finder = SpanFinder(builder("smollm"))
    found = [send(finder, [n] * n, DOCUMENT, [n] * 9) for n in (20, 77, 31, 18)]
    assert found == [[], [(77, 300)], [(31, 300)], [(18, 300)]]
    [span] = finder.spans()
    assert (span.id, span.tokens, span.uses) == (span_id(span.text), 300, 3)
    assert span.text == builder("smollm").tokenizer.decode(DOCUMENT)


def test_a_shorter_text_needs_more_sightings_to_repay_its_encoding():
    finder = SpanFinder(builder("smollm"))
    found = [bool(send(finder, [n] * n, DOCUMENT[10:60], [n] * 9)) for n in range(20, 25)]
    assert found == [False, False, True, True, True]


def test_the_sketch_remembers_a_document_that_other_traffic_has_pushed_out():
    finder, found = SpanFinder(builder("smollm"), max_tokens=4000), []
    for n in (20, 77, 31):
        found.append(send(finder, [n] * n, DOCUMENT, [n] * 9))
        assert not any(send(finder, 500) for _ in range(10))
    assert found == [[], [], [(31, 300)]]


def test_a_span_may_lack_a_few_tokens_at_its_ends_but_not_in_its_middle():
    finder = warmed()
    assert send(finder, [20] * 7, DOCUMENT[2:-3], [20]) == [(7, 295)]
    assert send(finder, 7, DOCUMENT, DOCUMENT) == [(7, 300), (307, 300)]
    assert (7, 300) not in send(finder, 7, DOCUMENT[:150], [20], DOCUMENT[151:], 9)


def test_the_exact_prefix_is_left_alone():
    finder = warmed()
    assert send(finder, 10, DOCUMENT, 30, known=304) == []
    assert send(finder, 10, DOCUMENT, 30, known=16) == [(16, 294)]


def test_scopes_share_neither_spans_nor_counts():
    finder = warmed()
    assert [send(finder, 9, DOCUMENT, 9, scope=("tenant", salt)) for salt in "abcd"] == [[]] * 4
    assert (len(finder.spans("")), finder.spans(("tenant", "a"))) == (1, [])
    assert not finder.forget(("tenant", "a"), finder.spans()[0].id)
    assert finder.forget("", finder.spans()[0].id)
    assert finder.spans() == []


@pytest.mark.parametrize("name", ["smollm", "dream"])
def test_growing_chats_stay_private_even_if_no_prefix_is_known(name):
    prompts = builder(name)
    finder, chats = SpanFinder(prompts), [[], []]
    for turn in range(8):
        for index, chat in enumerate(chats):
            chat.append(Message("user", prose(80, f"question {turn} {index}")))
            layout = prompts.chat(chat)
            assert all(finder.rewrite(layout, "") is layout for _retry in range(3))
            chat.append(Message("assistant", prose(80, f"answer {turn} {index}")))
    assert finder.spans() == []


@pytest.mark.parametrize(("name", "spans"), [("smollm", 0), ("dream", 1), ("gpt2", 0)])
def test_a_common_opening_is_a_span_only_where_no_prefix_cache_serves_it(name, spans):
    prompts = builder(name)
    finder = SpanFinder(prompts)
    for index in range(6):
        messages = [Message("system", prose(80, 0)), Message("user", f"{index}?")]
        layout = finder.rewrite(prompts.chat(messages), "")
    assert len(layout.shared) == spans
    assert all(prompts.tokenizer.control_tokens.isdisjoint(span.tokens) for span in layout.shared)


def test_declared_spans_and_the_suffix():
    prompts = builder("modernbert")
    finder, declared = SpanFinder(prompts), prose(90, "declared")
    for index in range(4):
        parts = [Part(prose(index + 1, index)), Part(declared, span=True)]
        layout = prompts.completion(parts, suffix=prose(index + 1, index) + "\n" + prose(90, "end"))
        rewritten = finder.rewrite(layout, "")
    assert rewritten.prompt == layout.prompt
    assert rewritten.tokens == layout.tokens
    assert [type(segment) is Private for segment in rewritten.suffix] == [True, False, True]
    assert_in_order(rewritten)


def test_spans_expire_unless_used():
    now = [0.0]
    finder = warmed(ttl=60, clock=lambda: now[0])
    now[0] = 50
    assert send(finder, 9, DOCUMENT, 9)
    now[0] = 100
    [span] = finder.spans()
    assert (span.expires, finder.expired()) == (110, [])
    now[0] = 111
    assert (finder.spans(), finder.expired(), finder.expired()) == ([], [span], [])


def test_the_least_recently_used_spans_make_room():
    finder = warmed(max_tokens=1400)
    for seed in range(10):
        for _ in range(3):
            send(finder, 9, noise(300, seed), 9)
        assert send(finder, 9, DOCUMENT, 9)
    assert (len(finder.spans()), len(finder.expired())) == (4, 7)


def test_a_long_text_is_cut_into_several_spans():
    finder, long = SpanFinder(builder("smollm")), noise(10_000, "long")
    found = [send(finder, [n] * n, long, [n]) for n in range(20, 24)][-1]
    assert sum(length for _, length in found) == len(long)
    assert max(length for _, length in found) <= MAX_TOKENS


def test_any_mix_of_fragments_keeps_its_tokens_and_positions():
    draw = random.Random(0)
    texts = [noise(draw.randrange(5, 400), seed) for seed in range(8)]
    texts += [[500] * 200, noise(7, 0) * 40, noise(60, 1) * 5, [1], [2]]
    finder, found = SpanFinder(builder("smollm"), max_tokens=3000), 0
    for _ in range(500):
        pieces = [text[draw.choice([0, 0, 3, 40]) :] for text in draw.choices(texts, k=5)]
        known = draw.choice([0, 0, 64])
        spans = send(finder, *pieces, known=known)
        assert all(position >= known for position, _ in spans)
        found += len(spans)
    assert found > 500


@pytest.mark.parametrize("paragraphs", [1, 5])
def test_three_of_twenty_real_documents_are_covered(reference_dir, paragraphs):
    library = read_library(reference_dir / "data/xquad/xquad.en.json", 20, paragraphs)
    result = measure(builder("smollm"), library, per_request=3, warm_up=60, requests=100, seed=0)
    assert result.coverage >= 0.8
    assert result.spans <= 30
