import json

from affix.cluster.cli import main
from support.tiny_models import tiny_model


def test_matching_is_measured_at_each_size(capsys):
    options = ["--model", str(tiny_model("llama")), "--documents", "10,300", "--words", "50"]
    assert main(["bench", "collections", *options, "--no-sync", "--json"]) == 0
    small, large = json.loads(capsys.readouterr().out)
    assert (small["documents"], large["documents"]) == (10, 300)
    assert 0 < small["index_bytes"] < large["index_bytes"]
