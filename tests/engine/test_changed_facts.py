"""Kept KV was shaped by text that is gone. A real model must answer with what is there now."""

import pytest

from affix.engine import Engine, Message, Request, Reuse, Sampling
from affix.engine.text.builder import NEUTRAL_LEAD_IN

pytestmark = pytest.mark.slow

OLD = {"day": "3 March 2024", "folder": "home/atlas", "count": "417"}
NEW = {"day": "19 October 2025", "folder": "srv/beacon", "count": "862"}
QUESTIONS = {
    "day": ("What is today's date?", "Today's date is"),
    "folder": ("What is the working folder?", "The working folder is /"),
    "count": ("How many tests passed?", "The test run has finished:"),
}


@pytest.fixture(scope="module")
def engine():
    with Engine("HuggingFaceTB/SmolLM2-360M-Instruct", discover=True, device_cache=2**28) as engine:
        yield engine


def conversation(question, opening, day, folder, count):
    first, *others = NEUTRAL_LEAD_IN.splitlines()
    return [
        Message("system", f"Today's date is {day}. The working folder is /{folder}.\n{first}"),
        Message("user", f"The test run has finished: {count} tests passed. Now read my notes."),
        Message("assistant", "I am ready for your notes."),
        Message("user", "\n".join(others)),
        Message("assistant", "I have read them."),
        Message("user", question),
        Message("assistant", opening),
    ]


@pytest.mark.parametrize("fact", QUESTIONS)
def test_a_changed_fact_is_answered_with_its_new_value(engine, fact):
    def ask(facts):
        messages = conversation(*QUESTIONS[fact], **facts)
        layout = engine.prompts.chat(messages, continue_final_message=True)
        return engine.generate(Request(layout, Sampling(max_tokens=12), Reuse(salt=fact)))

    assert OLD[fact] in ask(OLD).text
    answer = ask(OLD | {fact: NEW[fact]})
    assert sum(use.tokens for use in answer.report.kept) > 80
    assert NEW[fact] in answer.text and OLD[fact] not in answer.text
