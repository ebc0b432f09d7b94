"""Policies' parameters, in the simulator and the server."""

import json
import re
import sys

import pytest

from affix.cluster.cli import main
from affix.cluster.launch.preflight import check_settings
from affix.cluster.launch.settings import Settings
from affix.policies import PolicyError, make_policy
from affix.policies.routing import make_router
from affix.policies.simulator import Case, generate, replay

PLUGIN = """
from __future__ import annotations
from affix.policies.cache import LRU
from affix.policies.routing.routers import LeastLoaded

class Tuned(LRU):
    def __init__(self, capacity, window: int | None = None, decay=1, label="a", *, eager=False):
        super().__init__(capacity)
        self.given = window, decay, label, eager

class Open(LRU):
    def __init__(self, capacity, **given):
        super().__init__(capacity)
        self.given = given

class Picky(LeastLoaded):
    def __init__(self, bias: float = 0):
        self.bias = bias
"""


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    (tmp_path / "tunable.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("tunable", None)


def swept(capsys, *arguments):
    command = ["simulate", "rag", "--requests=1000", "--capacity=100", "--json", *arguments]
    assert main(command) == 0
    return json.loads(capsys.readouterr().out)


def test_values_are_typed_as_the_constructor_has_them():
    policy = make_policy("tunable:Tuned:window=64, decay = 0.5,label=007,eager=true", 8)
    assert repr(policy.given) == "(64, 0.5, '007', True)"
    given = make_policy("tunable:Open:a=1,b-c=1.5,path=s3:x", 8).given
    assert repr(given) == "{'a': 1, 'b_c': 1.5, 'path': 's3:x'}"
    assert make_router("tunable:Picky:bias=2").bias == 2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("s3fifo:smal=0.2", "s3fifo has no option 'smal'; it has small, ghost, promote"),
        ("lru:size=2", "lru has no option 'size'; it has none"),
        ("lru:capacity=2", "no option 'capacity'"),
        ("s3fifo:0.2", "write a parameter as s3fifo:key=value"),
        ("s3fifo:small=2", "s3fifo: small must be from 0 to 1, not 2"),
        ("s3fifo:small=nan", "small must be a number, not 'nan'"),
        ("s3fifo:small=", "small must be a number, not ''"),
        ("s3fifo:promote=1.5", "promote must be a whole number"),
        ("s3fifo:small=0.1,0.2", "small takes one value here, not a list"),
        ("s3fifo:small=0.1,small=0.2", "small is given twice"),
        ("tunable:Tuned:eager=maybe", "eager must be true or false"),
    ],
)
def test_a_server_refuses_a_bad_parameter_before_it_starts(spec, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        check_settings(Settings.load({"eviction": spec}))


def test_lists_are_swept_in_every_combination(capsys):
    results = swept(capsys, "--policy=lru,s3fifo:small=0.05,0.5,promote=1,2,arc")
    settings = [f"s3fifo:small={s},promote={p}" for s in (0.05, 0.5) for p in (1, 2)]
    assert [result["policy"] for result in results] == ["lru", *settings, "arc"]
    assert len({result["hits"] for result in results[1:5]}) == 4


def test_a_word_in_a_list_is_a_value_unless_it_names_a_policy(capsys):
    results = swept(capsys, "--policy=tunable:Tuned:label=x,y,fifo,tunable:Open")
    names = ["tunable:Tuned:label=x", "tunable:Tuned:label=y", "fifo", "tunable:Open"]
    assert [result["policy"] for result in results] == names


def test_routers_are_swept_too(capsys):
    results = swept(capsys, "--policy=lru", "--replicas=2", "--routing=tunable:Picky:bias=1,2,ttft")
    names = ["tunable:Picky:bias=1", "tunable:Picky:bias=2", "ttft"]
    assert [result["routing"] for result in results] == names


def test_a_sweep_too_large_to_run_is_refused(capsys):
    values = ",".join(map(str, range(1000)))
    spec = f"tunable:Open:a={values},b={values},c={values}"
    assert main(["simulate", "rag", "--policy", spec]) == 1
    assert "over 10,000 combinations" in capsys.readouterr().err


def test_s3fifo_with_all_its_room_in_one_queue_and_no_repeats_is_fifo():
    trace = generate("rag:blocks=1,skew=0,documents=5000", requests=1000)
    small = replay(trace, Case("s3fifo:small=1,ghost=0,promote=3", 200))
    assert small["hits"] == replay(trace, Case("fifo", 200))["hits"] > 0
