import json
import subprocess
import sys

import pytest

from support.tiny_models import tiny_model


@pytest.mark.slow
def test_every_tier_is_measured_for_spans_and_prefixes(tmp_path):
    """The benchmark itself fails if a request's KV comes from another tier than it names."""
    options = ["--model", tiny_model("llama"), "--span-tokens", "128", "--rounds", "1"]
    command = [sys.executable, "-m", "affix.bench", "tiers", "--json", "--folder", tmp_path]
    result = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["tokens"] == 512
    for kind in ("spans", "prefix"):
        assert report["first_token_seconds"][kind].keys() >= {"device", "host", "disk"}
    assert not list(tmp_path.iterdir())
