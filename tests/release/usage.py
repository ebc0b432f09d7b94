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
REDIS_FILES = {"hash": "hashes.json", "list": "lists.json", "zset": "sorted-sets.json"}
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
    "an exact prefix": ("float32", "A prompt that fills two whole pages.", Reuse(), "head"),
    "pages on both sides of a span": ("float32", _ACROSS_A_SPAN, Reuse(), "head"),
    "a tenant's salt": (
        "float32",
        _ACROSS_A_SPAN,
        Reuse(tenant="ferry line", salt="pepper"),
        "head",
    ),
    "bfloat16": ("bfloat16", _ACROSS_A_SPAN, Reuse(), "head"),
    "a lead-in": ("float32", _ACROSS_A_SPAN, Reuse(), "primed"),
}
DOCUMENTS = {
    "sea/Hestøy.txt": "The lamp at Hestøy was first lit in 1871.",
    "birds.txt": NOTICE[::-1],
}
_TURNS = [
    "When does the ferry go?",
    [
        {"type": "function_call", "call_id": "call_1", "name": "look_up", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": NOTICE},
    ],
    [{"role": "user", "content": [{"type": "input_text", "text": "And back?"}]}],
]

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
    """Leaves each tenant a schema, a span and a collection, between them with every option."""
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
    documents = [{"name": name, "text": text} for name, text in DOCUMENTS.items()]
    plain = {"documents": [*documents, {"name": "removed", "text": "Gone."}], "warm": False}
    full = {"documents": documents, "match": True, "pin": True, "ttl": 1e10, "cache_salt": "pepper"}
    full |= {"lead_in": "Notices.", "anchor_ratio": 0.25, "anchor_depth": 0.5}
    calls += [
        ("PUT", "/v1/collections/island", operator, {"json": plain}),
        ("PATCH", "/v1/collections/island", operator, {"json": {"remove": ["removed"]}}),
        ("PUT", "/v1/collections/island", ferry_line, {"json": full}),
    ]
    for method, route, headers, body in calls:
        http.request(method, route, headers=headers, **body).raise_for_status()


def declarations(http):
    """All that the API tells each tenant about what it declared, but for the state of its KV."""

    def lasting(fields):
        passing = ("resident", "resident_spans", "warming", "warnings", "capacity_bytes")
        return {name: value for name, value in fields.items() if name not in passing}

    def get(route, key):
        return http.get(route, headers=bearer(key)).raise_for_status().json(object_hook=lasting)

    found = {}
    for key, tenant in _TENANTS.items():
        kinds = {"schemas": "name", "spans": "id", "collections": "name"}
        if get("/v1/collections", key)["data"]:
            kinds["collections/island/documents"] = "name"
        for kind, name in kinds.items():
            names = sorted(listed[name] for listed in get(f"/v1/{kind}", key)["data"])
            found[f"{kind} of {tenant!r}"] = [get(f"/v1/{kind}/{each}", key) for each in names]
    return found


def respond(http, turn, previous, **fields):
    body = {"input": turn, "previous_response_id": previous, "max_output_tokens": 16, **fields}
    answer = http.post("/v1/responses", json=body, headers=bearer(list(KEYS)[1]))
    return answer.raise_for_status().json()


def converse(http):
    """Stores a chain of responses. Gives them, and the length of a prompt after each."""
    chain = []
    for turn in _TURNS:
        chain.append(respond(http, turn, chain[-1]["id"] if chain else None))
    later = [respond(http, "Why?", each["id"], store=False) for each in chain]
    return {"chain": chain, "next_prompts": [each["usage"]["input_tokens"] for each in later]}


def generate_over_disk(model, folder, case):
    """The output of a new engine whose only lower tier is `folder`."""
    dtype, prompt, reuse, encoding = KV_CASES[case]
    options = {"device": "cpu", "dtype": dtype, "device_cache": 1 << 20, "always_load": True}
    with (
        contextlib.closing(LocalStore(0, 1 << 20, folder)) as store,
        Engine(model, store=store, **options) as engine,
    ):
        sampling = Sampling(max_tokens=8, ignore_eos=True, logprobs=2)
        layout = engine.prompts.completion(prompt, span_encoding=encoding)
        return engine.generate(Request(layout, sampling, reuse))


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
