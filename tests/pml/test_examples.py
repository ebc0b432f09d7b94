import runpy
import sys
from pathlib import Path

import pytest

from support.local_server import local_server
from support.tiny_models import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ["document_qa", "code_context", "personalization", "template"]),
        ("modernbert", ["diffusion_infill"]),
    ],
)
def test_each_example_ends_on_a_cache_hit(family, names, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["example"])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with local_server(tiny_model(family)) as server:
        monkeypatch.setenv("AFFIX_URL", server.url)
        try:
            for name in names:
                runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
                last = capsys.readouterr().out.strip().splitlines()[-1]
                assert last.endswith("prompt tokens cached]") and "; 0 of" not in last
        finally:
            sys.modules.pop("common", None)  # It has read the server's address.
