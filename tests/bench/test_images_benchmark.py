"""`affix bench images`, on a tiny checkpoint."""

import json

import pytest

from affix.cluster.cli import main
from support.tiny_vision import vision_model


@pytest.mark.slow
def test_it_times_both_sides_and_measures_reuse_beside_the_shuffle(capsys):
    options = ["--model", str(vision_model("idefics3")), "--dtype", "float32", "--json"]
    assert not main(["bench", "images", *options, "--rounds", "1", "--questions", "2"])
    found = json.loads(capsys.readouterr().out)
    assert found["ratio"] == found["seconds"]["transformers"] / found["seconds"]["Affix"]
    assert {"spans", "full attention, shuffled"} < found["quality"].keys()
    assert all(own["kl"] > 0 and 0 <= own["top1"] <= 1 for own in found["quality"].values())
