"""Finds an application's store actors, and keeps a live copy of the keys that each holds."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from affix.actors.node_store.actor import Mark, News, NodeStore, StoreSettings
from affix.kvstore.status import TierName
from affix.kvstore.tiers.files import Stored

log = logging.getLogger(__name__)

NAME_PREFIX = "affix-store/"
_DISCOVERY_SECONDS = 2.0
_HEAD_SECONDS = 3.0
_RETRY_SECONDS = 0.25

Holder = tuple[str, TierName]
"""A node, and one of its tiers."""


def find_stores(scope: str, known: Callable[[str], bool] = lambda node: False) -> dict[str, Any]:
    """Actor handles by node id."""
    actors = {}
    listed: Any = ray.util.list_named_actors(all_namespaces=True)
    for entry in listed:
        node = entry["name"].removeprefix(NAME_PREFIX)
        if entry["namespace"] == scope and node != entry["name"] and not known(node):
            with suppress(ValueError):  # It has just died.
                actors[node] = ray.get_actor(entry["name"], scope)
    return actors


def start_store(settings: StoreSettings, node: str) -> Any:
    """The node's store, made if there is none."""
    options = ray.remote(NodeStore).options(
        name=NAME_PREFIX + node,
        namespace=settings.scope,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        max_restarts=-1,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
    )
    return options.remote(settings)


@dataclass(eq=False)
class View:
    """One store as last heard. Only the watcher's thread changes its keys."""

    node: str
    actor: Any
    answering: bool = False
    retry_at: float = 0.0
    mark: Mark | None = None
    keys: dict[TierName, dict[bytes, Stored]] = field(default_factory=dict)
    capacities: dict[TierName, int] = field(default_factory=dict)
    folder: Path | None = None

    def take(self, news: News, index: "HolderIndex") -> None:
        if news.afresh:
            index.forget(self)
        keys = {tier: {} for tier in news.capacities} if news.afresh else self.keys
        for tier, key, stored in news.changes:
            index.note(key, (self.node, tier), held=bool(stored))
            if stored:
                keys[tier][key] = stored
            else:
                keys[tier].pop(key, None)
        if news.afresh:
            self.keys, self.capacities, self.folder = keys, news.capacities, news.folder
        self.mark, self.answering = news.mark, True


class HolderIndex(dict[bytes, tuple[Holder, ...]]):
    """Its values are replaced whole, so any thread may read them."""

    def note(self, key: bytes, holder: Holder, held: bool) -> None:
        others = tuple(each for each in self.get(key, ()) if each != holder)
        if held or others:
            self[key] = (*others, holder) if held else others
        else:
            self.pop(key, None)

    def forget(self, view: View) -> None:
        for tier, keys in view.keys.items():
            for key in keys:
                self.note(key, (view.node, tier), held=False)


class Watcher:
    """Holds a long poll open on every store. Given `own`, it also keeps this node's store alive.

    Only finding new stores needs Ray's head, so that has a thread of its own to wait on.
    """

    def __init__(self, scope: str, own: StoreSettings | None = None) -> None:
        self.node = ray.get_runtime_context().get_node_id()
        self.views: dict[str, View] = {}
        """By node id. Replaced whole when the nodes change, so any thread may iterate."""
        self.own_failure: RayError | None = None
        self._index = HolderIndex()
        self._scope = scope
        self._own = own
        self._heard = threading.Condition()
        self._stopped = threading.Event()
        self._discovery_wanted = threading.Event()
        self._discovered_at = 0.0
        self._head_is_away = False
        self._discover()
        self._threads = [
            threading.Thread(target=self._keep_polling, name="affix-store-watch", daemon=True),
            threading.Thread(target=self._keep_discovering, name="affix-store-find", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def holders(self, key: bytes) -> list[Holder]:
        views, known = self.views, self._index.get(key, ())
        return [each for each in known if (view := views.get(each[0])) and view.answering]

    def refresh(self) -> None:
        """Waits until new stores have been looked for, unless the head is away."""
        asked = time.monotonic()
        self._discovery_wanted.set()
        if not self.wait_until(
            lambda: self._head_is_away or self._discovered_at >= asked, _HEAD_SECONDS
        ):
            self._head_is_away = True

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        with self._heard:
            return bool(self._heard.wait_for(condition, seconds))

    def catch_up(self, view: View, mark: Mark) -> None:
        """Waits until the view shows what a call has just done."""

        def arrived() -> bool:
            return not view.mark or view.mark.epoch != mark.epoch or view.mark >= mark

        self.wait_until(arrived, _DISCOVERY_SECONDS)

    def close(self) -> None:
        self._stopped.set()
        self._discovery_wanted.set()
        for thread in self._threads:
            thread.join(_DISCOVERY_SECONDS)

    def _is_running(self) -> bool:
        return not self._stopped.is_set() and ray.is_initialized()

    def _keep_discovering(self) -> None:
        warned = False
        while True:
            self._discovery_wanted.wait(_DISCOVERY_SECONDS)
            self._discovery_wanted.clear()
            if not self._is_running():
                return
            try:
                self._discover()
                warned = False
            except Exception as error:  # This thread must go on.
                if not warned:
                    log.warning("can't look for new stores, but the known ones serve: %s", error)
                self._head_is_away = warned = True

    def _discover(self) -> None:
        began = time.monotonic()
        found = find_stores(self._scope, self.views.__contains__)
        if self._own and self.node not in found and self.node not in self.views:
            found[self.node] = start_store(self._own, self.node)
        with self._heard:
            if found:
                self.views = {node: View(node, actor) for node, actor in found.items()} | self.views
            self._discovered_at, self._head_is_away = began, False
            self._heard.notify_all()

    def _keep_polling(self) -> None:
        polls: dict[Any, View] = {}
        while self._is_running():
            try:
                self._poll(polls)
            except Exception as error:  # This thread must go on.
                log.warning("can't watch the stores: %s", error)
                self._stopped.wait(_DISCOVERY_SECONDS)

    def _poll(self, polls: dict[Any, View]) -> None:
        now = time.monotonic()
        for view in set(self.views.values()).difference(polls.values()):
            if now >= view.retry_at:
                resident = self._own is not None and view.node == self.node
                polls[view.actor.news.remote(view.mark, resident)] = view
        if not polls:
            self._stopped.wait(_RETRY_SECONDS)
            return
        for reply in ray.wait(list(polls), timeout=_RETRY_SECONDS)[0]:
            self._settle(polls.pop(reply), reply)

    def _settle(self, view: View, reply: Any) -> None:
        try:
            view.take(ray.get(reply), self._index)
        except ActorUnavailableError:  # Restarting.
            view.answering, view.retry_at = False, time.monotonic() + _RETRY_SECONDS
        except RayError as error:
            view.answering = False
            self._index.forget(view)
            with self._heard:
                self.views = {node: kept for node, kept in self.views.items() if kept is not view}
            if view.node == self.node:
                self.own_failure = error
        with self._heard:
            self._heard.notify_all()
