"""`affix serve` on a GGUF file, with 8-bit KV and a calibration."""

import pytest

from affix.engine import Engine, Part, Request, Sampling
from support.calibrations import random_calibration
from support.gguf_files import write_gguf
from support.http_calls import sources
from support.server import Server, with_spans
from support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def test_it_says_what_runs_and_its_stored_kv_serves_only_its_own_type(tmp_path):
    file = write_gguf(tiny_model("llama"), tmp_path / "tiny model.gguf", lambda _: "Q4_0")
    prompt, found = with_spans("The ferry leaves at noon. " * 40), []
    options = {"state_dir": tmp_path / "state", "dtype": "float32", "speculative_tokens": 4}
    options["calibration"], calibration = random_calibration(file)
    notes = with_spans("Tea is at four.", "Owls hunt at night.", "Ice melts.")
    for kv_dtype in ("int8", "auto"):
        with Server(file, kv_dtype=kv_dtype, **options) as server:
            found += sources(server.complete(prompt))
            plain = server.complete("Hello", max_tokens=12, temperature=0, return_token_ids=True)
            fitted = server.complete(notes, max_tokens=12, temperature=0, return_token_ids=True)
            state = server.http.get("/v1/cluster").json()
            line = server.wait_for_log("Weights: .*")[0]
        with Engine(file, dtype="float32", kv_dtype=kv_dtype) as engine:
            asked = Request(engine.prompts.completion("Hello"), Sampling(max_tokens=12))
            assert plain["choices"][0]["token_ids"] == engine.generate(asked).tokens
            parts = [Part(each["text"], bool(each.get("span"))) for each in notes]
            asked = Request(engine.prompts.completion(parts), Sampling(max_tokens=12))
            assert fitted["choices"][0]["token_ids"] != engine.generate(asked).tokens
        with Engine(
            file, dtype="float32", kv_dtype=kv_dtype, calibration=options["calibration"]
        ) as own:
            assert fitted["choices"][0]["token_ids"] == own.generate(asked).tokens
        kv, kernels = engine.info.kv_dtype, engine.info.kernels
        assert (state["model"]["quantization"], state["model"]["kv_dtype"]) == ("GGUF Q4_0", kv)
        assert state["replicas"][0]["kernels"] == kernels
        assert line == (
            f"Weights: GGUF Q4_0; KV: {kv}; kernels: {kernels}; speculation: up to 4 tokens; "
            f"calibration: {calibration.digest.hex()[:12]}"
        )
    assert found == ["computed", "computed"]
