"""The checks themselves: each kind of break is caught, and additions aren't."""

import argparse
import json
import sys
import types

import httpx
import pytest

from release import command_surface, http_surface, python_surface
from release.compatibility import breaks, losses

LIBRARY = """
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

class Times(NamedTuple):
    first: float
    last: float

@dataclass
class Report:
    hits: int
    times: Times
    source: Literal["host", "disk"]
    earlier: "Report | None"

@dataclass
class Options:
    ratio: float = 0.2
    stop: list = field(default_factory=list)

class Refusal(ValueError):
    pass

class Policy(ABC):
    @abstractmethod
    def evict(self): ...
    def miss(self): ...

class Runner:
    def __init__(self, model, size=1, *, dtype="auto"):
        self.model = model
    def __enter__(self): ...
    def run(self, prompt, options=Options()) -> list[Report]: ...
    @property
    def busy(self): ...
"""
EXPORTS = ("Options", "Policy", "Refusal", "Runner")


@pytest.fixture
def python(monkeypatch):
    def describe(source):
        module = types.ModuleType("library")
        monkeypatch.setitem(sys.modules, "library", module)
        exec(source, vars(module))
        exported = {name: vars(module)[name] for name in EXPORTS if name in vars(module)}
        example = module.Runner.__new__(module.Runner)
        vars(example).update({"model": "m"} if "self.model" in source else {})
        return python_surface.describe(exported, [example], "library")

    return describe


def changed(source, old, new):
    assert old in source
    return source.replace(old, new)


def assert_verdict(released, today, complaint):
    found = breaks(json.loads(json.dumps(released)), today)
    assert any(complaint in line for line in found) if complaint else found == [], found


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("Refusal", "Denial", "Refusal is gone"),
        ("(ValueError)", "(KeyError)", "bases lost ['ValueError']"),
        ("def run", "def go", "Runner.run is gone"),
        ("def run", "async def run", "Runner.run: kind"),
        ("__enter__", "enter", "Runner.__enter__ is gone"),
        ("self.model", "self._model", "Runner.model is gone"),
        ("    @property\n", "", "Runner.busy: kind"),
        ("model, size=1", "size=1, model=None", "Runner: positional"),
        ("size=1, *", "*, size=1", "Runner: positional"),
        ("size=1", "size", "Runner: required"),
        ("size=1", "size=2", "defaults.size was 1"),
        ("dtype=", "precision=", "keywords lost ['dtype']"),
        ("*, dtype", "*, device, dtype", "Runner: required"),
        ("    ratio:", "    seed: int = 0\n    ratio:", "Options: positional"),
        ("0.2", "0.3", "Runner.run: defaults.options.ratio"),
        ("default_factory=list", "default_factory=lambda: ['.']", "Options: defaults.stop"),
        ("    def miss", "    @abstractmethod\n    def miss", "Policy: must_define"),
        ("hits", "found", "Runner.run.hits is gone"),
        ("list[Report]", "list[dict]", "Runner.run no longer gives"),
        ('"host", ', "", "Runner.run.source: choices lost ['host']"),
        ("last: float", "last: float\n    mean: float", "Runner.run.times: unpacks_as"),
        ("Report", "Summary", None),
        ('"host", ', '"host", "remote", ', None),
        ("hits: int", "hits: int\n    misses: int", None),
        ("size=1", "size=1, threads=0", None),
        ("*, dtype", "*, device=None, dtype", None),
        ("prompt,", "prompt='',", None),
        ("=list)", "=list)\n    seed: int = 0", None),
        ("    @property", "    def warm(self): ...\n    @property", None),
        ("    @property\n    def busy(self): ...", "    busy: bool", None),
    ],
)
def test_changes_to_python(python, old, new, complaint):
    assert_verdict(python(LIBRARY), python(changed(LIBRARY, old, new)), complaint)


COMMAND = """
add("task", choices=["qa", "code"])
add("file")
add("--seed", default=0)
add("--json", action="store_true")
add("--layout", type=["packed", "alone"].index)
"""


def command(source):
    parser = argparse.ArgumentParser()
    exec(source, {"add": parser.add_argument})
    return {"eval": command_surface.describe(parser, ["packed", "alone"])}


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("--seed", "--random-seed", "--seed is gone"),
        ("default=0", "default=1", "--seed: default"),
        ("default=0", "required=True", "eval: required"),
        (', action="store_true"', "", "--json: takes"),
        (', "code"', "", "choices lost ['code']"),
        (', "alone"', "", "choices lost ['alone']"),
        ('add("task"', 'add("model")\nadd("task"', "argument 1: choices"),
        ('add("file")', 'add("file")\nadd("more")', "eval: required"),
        ('add("file")', 'add("file")\nadd("more", nargs="?")\nadd("--limit")', None),
        ('"--seed"', '"--random-seed", "--seed"', None),
        ('"code"', '"code", "maths"', None),
    ],
)
def test_changes_to_commands(old, new, complaint):
    assert_verdict(command(COMMAND), command(changed(COMMAND, old, new)), complaint)


DOCUMENT = """{
  "components": {"schemas": {"Part": {"properties": {"span": {"type": "boolean"}}}}},
  "paths": {"/v1/x": {"post": {"requestBody": {"content": {"application/json": {"schema": {
    "required": ["prompt"],
    "properties": {
      "prompt": {"anyOf": [{"type": "string"}, {"items": {"$ref": "#/components/schemas/Part"}}]},
      "n": {"default": 1, "maximum": 8},
      "cache": {"enum": ["dual", "none"]}}}}}}}}}}"""
ANSWER = '{"choices": [{"text": "a"}], "usage": {"tokens": 1}}'
METRICS = '# TYPE affix:hits_total counter\naffix:hits_total{tier="disk"} 1\n'


def served(text):
    document, answer, metrics = text.split("|")
    response = http_surface.describe_response(httpx.Response(200, json=json.loads(answer)))
    routes = http_surface.describe_routes(json.loads(document))
    return routes | {"answer": response} | http_surface.describe_metrics(metrics)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("/v1/x", "/v2/x", "POST /v1/x is gone"),
        ('"span"', '"shared"', "body.prompt[].span is gone"),
        ('["prompt"]', '["prompt", "n"]', "body: required"),
        ('{"type": "string"}, ', "", "types lost ['string']"),
        ('"maximum": 8', '"maximum": 4', "body.n: highest"),
        ('"maximum": 8', '"maximum": 8, "minimum": 1', "body.n: lowest"),
        ('"default": 1', '"default": 2', "body.n: default"),
        ('"dual", ', "", "choices lost ['dual']"),
        ('"text"', '"content"', "choices[].text: string"),
        ('"tokens": 1', '"tokens": "1"', "usage.tokens: number"),
        ("affix:hits", "affix:found", "metric affix:hits is gone"),
        ("tier=", "level=", "labels lost ['tier']"),
        ('"maximum": 8', '"maximum": 16', None),
        ('"dual", ', '"dual", "prefix", ', None),
        ('"n":', '"seed": {}, "n":', None),
        ('"tokens": 1', '"tokens": 2, "seconds": 1', None),
        ("tier=", 'node="a",tier=', None),
    ],
)
def test_changes_to_the_http_api(old, new, complaint):
    source = "|".join((DOCUMENT, ANSWER, METRICS))
    assert_verdict(served(source), served(changed(source, old, new)), complaint)


@pytest.mark.parametrize(
    ("opened", "whole"),
    [
        ({"rows": [{"name": "a", "expires": None, "added": 1}]}, True),
        ({"rows": [{"name": "a"}]}, False),
        ({"rows": [{"name": "b", "expires": None}]}, False),
        ({"rows": []}, False),
    ],
)
def test_stored_data_may_only_gain_fields(opened, whole):
    assert (losses({"rows": [{"name": "a", "expires": None}]}, opened) == []) == whole
