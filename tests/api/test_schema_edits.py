"""What the editor of a schema is told: conflicts, warnings, and errors at their place."""

import pytest

from support.http_calls import complete, ok
from support.local_server import local_server
from support.tiny_models import tiny_model


def schema(words):
    return f'<schema>\n  <module name="note">{words}</module>\n</schema>'


def put(server, name, words, headers=None, **params):
    path = f"/v1/schemas/{name}"
    return server.http.put(path, content=schema(words), headers=headers, params=params)


def test_a_write_from_an_old_version_is_refused(server):
    path = "/v1/schemas/shared"
    first = put(server, "shared", "First.", {"If-None-Match": "*"})
    old = {"If-Match": first.headers["ETag"]}
    assert ok(first)["etag"] == server.http.get(path).headers["ETag"] == old["If-Match"]
    second = ok(put(server, "shared", "Second.", old))
    for refused, cause in [
        (put(server, "shared", "Third.", old), "'shared' was changed"),
        (put(server, "shared", "Third.", {"If-None-Match": "*"}), "'shared' already exists"),
        (put(server, "absent", "Third.", {"If-Match": "*"}), "'absent' doesn't exist"),
        (server.http.patch(path, json={"ttl": 60}, headers=old), "was changed"),
        (server.http.delete(path, headers=old), "was changed"),
    ]:
        error = refused.json()["error"]
        assert (refused.status_code, error["code"]) == (412, "precondition_failed")
        assert cause in error["message"]
    assert second in ok(server.http.get("/v1/schemas"))["data"]

    either = {"If-Match": f"{old['If-Match']}, W/{second['etag']}"}
    expiring = server.http.patch(path, json={"ttl": 600}, headers=either)
    assert ok(expiring)["etag"] != second["etag"]
    ok(server.http.delete(path, headers={"If-Match": expiring.headers["ETag"]}))


@pytest.mark.parametrize("value", ["unquoted", "", '"open', '*, "a"'])
def test_a_malformed_condition_is_not_taken_for_none(server, value):
    refused = put(server, "malformed", "Text.", {"If-Match": value})
    assert refused.status_code == 400 and "If-Match" in refused.json()["error"]["message"]
    assert server.http.get("/v1/schemas/malformed").status_code == 404


def test_modules_are_listed_and_a_near_miss_is_pointed_out(server):
    words = '<b>Go</b> <parm name="x"/><module name="inner">Stay.</module>'
    [warning] = ok(put(server, "typo", words))["warnings"]
    assert (warning["line"], warning["column"]) == (2, 33)
    assert "did you mean <param>?" in warning["message"]
    stored = ok(server.http.get("/v1/schemas/typo"))
    assert stored["warnings"] == [warning]
    assert [(each["name"], each["tokens"]) for each in stored["modules"]] == [
        ("note", len('<b>Go</b> <parm name="x"/>')),
        ("note/inner", len("Stay.")),
    ]
    assert [each["id"] for each in stored["modules"]] == stored["spans"]


def test_a_module_that_is_too_long_is_named_at_its_place():
    engine = {"max_model_len": 3000, "device_cache": 2**20}
    with local_server(tiny_model("llama"), engine=engine) as server:
        pool = server.engine.info.pages * server.engine.info.page_size
        for words, cause in [
            ("x" * 3001, "longer than the model's context"),
            ("x" * 2000 + '<param name="p" len="1500"/>.', "3,501 tokens to encode"),
            ("x" * (pool - 1), "the device cache holds"),
        ]:
            error = put(server, "long", words, warm=True).json()["error"]
            assert "module 'note'" in error["message"] and cause in error["message"]
            assert (error["line"], error["column"]) == (2, 3)
        assert put(server, "a b", "Text.").json()["error"]["line"] is None


def test_the_sample_prompt_runs_as_it_is(server):
    source = """<schema>For <param name="audience" len="3"/>: <param name="found" type="documents"/>
      <module name="plan">Go <param name="when" len="9" scaffold='"now"'/>
        <union><module name="oslo">to Oslo</module><module name="lima">to Lima</module></union>
      </module>
      <scaffold name="s"><module name="a">Left.</module><module name="b">Right.</module></scaffold>
    </schema>"""
    ok(server.http.put("/v1/schemas/sampled", content=source))
    prompt = ok(server.http.get("/v1/schemas/sampled"))["sample_prompt"]
    answer = complete(server, prompt, prompt_format="pml", return_prompt_pieces=True)
    seen = "".join(piece["text"] for piece in answer["affix"]["prompt_pieces"])
    for words in ("For au:", "The second document.", 'Go "now"', "to Oslo", "Left.", "Right."):
        assert words in seen
    assert "Lima" not in seen
