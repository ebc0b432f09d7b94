"""What a user does with Affix. A release does it to write its fixtures, and tests do it again."""

import contextlib
import io
import json
import shutil

from affix.cluster.cli import main
from affix.engine import Engine, Part, Request, Reuse, Sampling
from affix.kvstore import LocalStore
from release import snapshots

KEYS = {"key-of-the-operator-1": {"role": "admin"}, "key-of-the-ferry-line-2": "ferry line"}
_TENANTS = dict(zip(KEYS, ["", "ferry line"], strict=True))
SPAN_ENCODING = "head"
"""Asked for by name: stored work has to stay usable, but a default may change."""
NOTICE = "The ferry to Hestøy leaves at 07:40."
SCHEMA = """<schema name="trips">
  <module name="plan">Stay for <param name="days" len="4"/>.</module>
  <union><module name="oslo">Oslo</module><module name="lima">Lima</module></union>
</schema>
"""
PML_PROMPT = '<prompt schema="trips"><plan days="3"/><lima/>Pack?</prompt>'

_ACROSS_A_SPAN = [Part("Read this first: "), Part("Ferry: 07:40.", True), Part(" When does it go?")]
KV_CASES = {
    "an exact prefix": ("float32", "A prompt that fills two whole pages.", Reuse()),
    "pages on both sides of a span": ("float32", _ACROSS_A_SPAN, Reuse()),
    "a tenant's salt": ("float32", _ACROSS_A_SPAN, Reuse(tenant="ferry line", salt="pepper")),
    "bfloat16": ("bfloat16", _ACROSS_A_SPAN, Reuse()),
}

_QUESTIONS = [
    {"id": "ferry", "context": NOTICE, "question": "When?", "answers": {"text": ["07:40"]}},
    {"id": "lamp", "context": "Lit in 1871.", "question": "Lit?", "answers": {"text": ["1871"]}},
]


def run(*arguments):
    """Runs the `affix` command in this process, and returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([str(argument) for argument in arguments]) == 0
    return output.getvalue()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def declare(http):
    """Leaves each tenant a schema and a span, between them with every option."""
    operator, ferry_line = map(bearer, KEYS)
    calls = [
        ("PUT", "/v1/schemas/trips", operator, {"content": SCHEMA}),
        ("PUT", "/v1/schemas/trips?ttl=1e10&pin=true", ferry_line, {"content": SCHEMA}),
        ("PUT", "/v1/schemas/deleted", operator, {"content": SCHEMA}),
        ("DELETE", "/v1/schemas/deleted", operator, {}),
        ("POST", "/v1/spans", operator, {"json": {"text": NOTICE, "ttl": 1e10}}),
    ]
    for salt in ("salt", "pepper"):
        body = {"text": NOTICE, "pin": True, "cache_salt": salt}
        calls.append(("POST", "/v1/spans", ferry_line, {"json": body}))
    for method, route, headers, body in calls:
        http.request(method, route, headers=headers, **body).raise_for_status()


def declarations(http):
    """All that the API tells each tenant about its schemas and spans."""

    def get(route, key):
        return http.get(route, headers=bearer(key)).raise_for_status().json()

    return {
        f"{kind} of {tenant!r}": [
            get(f"/v1/{kind}/{listed[name]}", key) for listed in get(f"/v1/{kind}", key)["data"]
        ]
        for key, tenant in _TENANTS.items()
        for kind, name in (("schemas", "name"), ("spans", "id"))
    }


def generate_over_disk(model, folder, case):
    """The output of a new engine whose only lower tier is `folder`, and that tier's state."""
    dtype, prompt, reuse = KV_CASES[case]
    options = {"device": "cpu", "dtype": dtype, "device_cache": 1 << 20, "always_load": True}
    with (
        contextlib.closing(LocalStore(0, 1 << 20, folder)) as store,
        Engine(model, store=store, **options) as engine,
    ):
        sampling = Sampling(max_tokens=8, ignore_eos=True, logprobs=2)
        layout = engine.prompts.completion(prompt, span_encoding=SPAN_ENCODING)
        output = engine.generate(Request(layout, sampling, reuse))
        return output, store.state()[0]


def evaluate(model, folder):
    """Runs `affix eval` in `folder`, over any journal in `eval/`, and returns its results."""
    shutil.copytree(model, folder / "model")
    (folder / "questions.json").write_text(json.dumps(_QUESTIONS))
    with contextlib.chdir(folder):
        run(
            *("eval", "squad", "questions.json", "--output", "eval", "--model", "model"),
            *("--device", "cpu", "--dtype", "float32", "--device-cache", "1MiB", "--timed", 0),
            *("--ratios", "0,0.5", "--selectors", "attention", "--max-tokens", 4, "--gap", 8),
            *("--span-encoding", SPAN_ENCODING),
        )
    return snapshots.read(folder / "eval/results.json")
