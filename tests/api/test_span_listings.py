"""What a monitor needs to name and count the spans that the tiers hold."""

from contextlib import closing

from affix.kvstore.tiers.store import LocalStore
from support.http_calls import complete, ok, span, text
from support.local_server import local_server
from support.tiny_models import tiny_model
from support.waiting import wait_for

WORDS = "The ferry sails from the north quay."


def test_a_spans_count_leaves_out_its_head_and_its_other_copies(tmp_path):
    def counts(server):
        state = ok(server.http.get("/v1/cluster"))
        return [[*holder["spans"].values()] for holder in state["replicas"] + state["tiers"]]

    with (
        closing(LocalStore(1 << 24, 1 << 24, tmp_path)) as store,
        local_server(tiny_model("llama"), store=store) as server,
    ):
        assert server.engine.prompts.framings.head
        for salt in ("one", "two"):
            complete(server, [text("See: "), span(WORDS)], span_encoding="head", cache_salt=salt)
        wait_for(lambda: all(counts(server)))
        assert counts(server) == [[len(WORDS)]] * 3
    with closing(LocalStore(1 << 24, 1 << 24, tmp_path)) as reopened:
        assert [*reopened.state()[1].spans.values()] == [len(WORDS)]


def test_documents_and_modules_are_found_by_their_span_ids(server):
    documents = [{"name": "sea/ferry", "text": WORDS}]
    ok(server.http.put("/v1/collections/island", json={"documents": documents, "warm": True}))
    source = f'<schema><module name="boat">{WORDS}</module></schema>'
    [id] = ok(server.http.put("/v1/schemas/trips", content=source))["spans"]
    [found] = ok(server.http.post("/v1/documents/lookup", json={"ids": ["unknown", id]}))["data"]
    assert (found["collection"], found["name"], found["id"]) == ("island", "sea/ferry", id)
    [listed] = ok(server.http.get("/v1/schemas?modules=true"))["data"]
    assert listed["modules"] == [
        {"name": "boat", "id": id, "tokens": len(WORDS), "resident": ["device"]}
    ]
