import pytest

from support.tiny_models import tiny_model
from support.tool_templates import tool_model


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """A token is a byte, so prompts are long. A sliding window keeps them cheap."""
    base = tiny_model("mistral", vocab_size=263, num_hidden_layers=1, max_position_embeddings=65536)
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    return tool_model(tmp_path_factory.mktemp("agent"), tokens=markers, thinks="switch", base=base)
