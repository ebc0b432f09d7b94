"""OpenAI's `prediction`, which makes an answer sooner and never different."""

import pytest

from support.http_calls import chat, complete, fresh, generated, text

LETTERS = {"temperature": 3, "seed": 1, "max_tokens": 40}
LETTERS["logit_bias"] = dict.fromkeys(range(97, 123), 100)


def test_the_openai_client_is_told_how_much_of_its_prediction_held(server):
    options = {"model": "", "messages": [{"role": "user", "content": fresh()}], **LETTERS}
    create = server.openai.chat.completions.create
    plain = create(**options)
    answer = plain.choices[0].message.content
    assert plain.usage.completion_tokens_details is None

    content = [text(answer[:20]), text("?" + answer[21:])]
    whole = create(**options, prediction={"type": "content", "content": content})
    *chunks, last = create(
        **options,
        prediction={"type": "content", "content": answer},
        stream=True,
        stream_options={"include_usage": True},
    )
    assert whole.choices[0].message.content == answer
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
    edited, exact = (each.usage.completion_tokens_details for each in (whole, last))
    assert edited.accepted_prediction_tokens > 15 and edited.rejected_prediction_tokens
    assert exact.accepted_prediction_tokens > 30 and not exact.rejected_prediction_tokens
    assert whole.usage.completion_tokens == 40


@pytest.mark.parametrize(
    "prediction", [{}, "words", {"content": 7}, {"content": [3, {}]}, {"content": "ab" * 10**5}]
)
def test_a_prediction_of_no_use_changes_nothing(server, prediction):
    for ask in (chat, complete):
        assert generated(ask(server, "Hi", prediction=prediction)) == generated(ask(server, "Hi"))
