"""A program written against a release keeps working."""

import contextlib
import subprocess
import sys

import pytest

from affix.kvstore import LocalStore
from affix.policies import EvictionPolicy, make_policy
from affix.policies.routing import Router, make_router
from release import command_surface, http_surface, python_surface, snapshots
from release.compatibility import breaks
from support.local_server import local_server

PLUGIN = """
from affix.policies import EvictionPolicy
from affix.policies.routing import Router

class Keeper(EvictionPolicy):
    insert = hit = evict = remove = print

class Picker(Router):
    choose = print
"""
ENTRY_POINTS = """
[affix.eviction]
keeper = released_plugin:Keeper
[affix.routing]
picker = released_plugin:Picker
"""


def assert_kept(snapshot, today):
    found = breaks(snapshots.read(snapshot), today)
    assert not found, "\n".join(found)


def test_a_release_is_pinned():
    assert "19d0cad" in [release.name for release in snapshots.releases()]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.serve.*")
def test_python_names_and_signatures_remain(release, model):
    assert_kept(release / "python.json", python_surface.take(model))


def test_commands_flags_settings_variables_and_policies_remain(release):
    assert_kept(release / "commands.json", command_surface.take())


def test_routes_fields_and_metrics_remain(release, model, tmp_path):
    with (
        contextlib.closing(LocalStore(1 << 24, 1 << 24, tmp_path)) as store,
        local_server(model, store=store, discover=True) as server,
    ):
        pinned = release / "http.json"
        assert_kept(pinned, http_surface.take(server.http, snapshots.read(pinned)))


def test_an_installed_package_still_adds_policies(tmp_path, monkeypatch):
    (tmp_path / "released_plugin.py").write_text(PLUGIN)
    installed = tmp_path / "released_plugin-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: released-plugin\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)

    policy, router = make_policy("keeper", 8), make_router("picker")

    assert isinstance(policy, EvictionPolicy) and type(policy).__name__ == "Keeper"
    assert isinstance(router, Router) and type(router).__name__ == "Picker"


@pytest.mark.parametrize("module", ["affix.bench", "affix.cluster"])
def test_modules_still_run_as_commands(module):
    assert b"usage:" in subprocess.check_output([sys.executable, "-m", module, "--help"])
