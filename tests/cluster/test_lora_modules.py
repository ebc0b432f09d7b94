"""`affix serve --lora-modules`, on real Ray."""

import pytest
import torch

from support.adapters import saved_adapter
from support.server import Server
from support.tiny_models import tiny_model


@pytest.mark.slow
def test_an_adapter_from_the_settings_is_served_and_stays():
    base, prompt = tiny_model("llama"), [72, 105, 33]
    (folder, model), (other, _) = saved_adapter(base), saved_adapter(base, seed=1)
    expected = model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(0).max()
    with Server(base, lora_modules=f"a={folder}", max_loras=1) as server:
        loading = {"lora_name": "b", "lora_path": str(other)}  # The first makes way for it.
        server.http.post("/v1/load_lora_adapter", json=loading).raise_for_status()
        [choice] = server.complete(prompt, model="a", max_tokens=1, logprobs=0)["choices"]
        assert choice["logprobs"]["token_logprobs"] == [pytest.approx(float(expected), abs=1e-3)]
        refusal = server.http.post("/v1/unload_lora_adapter", json={"lora_name": "a"})
        assert "--lora-modules" in refusal.json()["error"]["message"]
