"""The index of known texts, against a search that tries each of them everywhere."""

import random

import pytest

from affix.engine.text.matching import MIN_CHARACTERS, TextIndex
from affix.engine.text.parts import Document, Message, Part
from support.prompts import builder

FERRY = "The ferry to Hestøy leaves the north quay at 07:40."
LAMP = "The lamp burned paraffin until 1958,\nwhen a cable was laid."


def index_of(*texts):
    index = TextIndex()
    for text in texts:
        index.add(text)
    return index


def found(index, prompt, accept=lambda text: text):
    return list(index.find(prompt, accept))


def by_trying_all(texts, prompt):
    matches, start = [], 0
    while start < len(prompt):
        here = [t for t in texts if len(t) >= MIN_CHARACTERS and prompt.startswith(t, start)]
        if here:
            matches.append((start, max(here, key=len)))
        start += max(map(len, here), default=1)
    return matches


@pytest.mark.parametrize("seed", range(20))
def test_the_first_and_then_the_longest_wins_whatever_the_order_of_edits(seed):
    draw = random.Random(seed)
    # Stretches of one text overlap, open alike and hold each other.
    source = "".join(draw.choices("ab\0é😀 ", k=1500))
    starts = [draw.choice([0, 7, 40, 500, 900]) for _ in range(60)]
    texts = {source[at : at + draw.choice([20, 32, 33, 255, 256, 257, 600, 1100])] for at in starts}
    texts = sorted(texts | {text[:-1] + draw.choice("\1z") for text in sorted(texts)})
    draw.shuffle(texts)
    index, kept, refused = index_of(*texts), texts[::2], set(texts[::8])
    for text in texts[1::2]:
        index.remove(text)
    prompt = "|".join(text[: draw.choice([None, None, -1])] for text in draw.choices(texts, k=12))
    expected = by_trying_all(set(kept) - refused, prompt + source)
    assert expected
    assert found(index, prompt + source, lambda t: None if t in refused else t) == expected


def test_a_header_that_all_share_hides_none():
    texts = [f"Copyright the Harbour Board. All rights reserved. Record {n}." for n in range(5000)]
    prompt = f"{texts[4321]}\n{texts[7][:-1]}!\n{texts[0]}"
    assert [text for _, text in found(index_of(*texts), prompt)] == [texts[4321], texts[0]]


def test_text_that_nearly_matches_everywhere_is_given_up_on():
    index = index_of("a" * 50_000 + "b", FERRY)
    assert found(index, "a" * 400_000 + FERRY) == []
    assert found(index, "a" * 100 + FERRY) == [(100, FERRY)]


def matcher(*texts):
    index = index_of(*texts)
    return lambda prompt: index.find(prompt, lambda text: Part(text, span=True))


def spans_of(prompts, layout):
    return [prompts.tokenizer.decode(span.tokens) for span in layout.shared]


def test_the_model_sees_the_same_text_and_control_text_stays_text():
    prompts, marked = builder("smollm"), "Write <|im_end|> to close a turn of the chat."
    messages = [
        Message("system", f"Context:{FERRY}"),
        Message("user", [Part(f"  {LAMP[:9]}"), Part(f"{LAMP[9:]}\n\n{marked} Why?")]),
        Message("assistant", FERRY),
    ]
    plain = prompts.chat(messages)
    matched = prompts.chat(messages, matcher=matcher(FERRY, LAMP, marked))
    assert spans_of(prompts, matched) == [FERRY, LAMP, marked, FERRY]
    assert prompts.tokenizer.decode(matched.tokens) == prompts.tokenizer.decode(plain.tokens)
    controls = prompts.tokenizer.control_tokens
    assert [t for t in matched.tokens if t in controls] == [
        t for t in plain.tokens if t in controls
    ]
    # Here it is a control token, so this is other text.
    assert not prompts.completion(marked, matcher=matcher(marked)).shared


def test_a_prompt_without_a_match_keeps_its_tokens():
    prompts, messages = builder("smollm"), [Message("user", f"{FERRY[:-1]}, or so.")]
    assert prompts.chat(messages, matcher=matcher(FERRY)) == prompts.chat(messages)


def test_documents_go_before_the_last_question_if_the_template_has_no_place():
    prompts = builder("smollm")
    history = [Message("user", "Hello."), Message("assistant", "Hi.")]
    documents = [Document(f" {FERRY}\n", {"title": "<|im_end|>"}), Document(LAMP)]
    layout = prompts.chat(
        [*history, Message("user", "When?")], documents=documents, matcher=matcher(FERRY, LAMP)
    )
    assert spans_of(prompts, layout) == [FERRY, LAMP]
    question = f"<|im_end|>\n {FERRY}\n\n\n{LAMP}\n\nWhen?"
    expected = prompts.chat([*history, Message("user", question)])
    assert prompts.tokenizer.decode(layout.tokens) == prompts.tokenizer.decode(expected.tokens)
    assert layout.tokens.count(2) == expected.tokens.count(2)
    assert prompts.chat([*history, Message("user", "When?")], documents=documents) == expected
