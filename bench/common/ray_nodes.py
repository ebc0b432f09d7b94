"""Several Ray nodes on this machine, kept on loopback as `affix serve`'s own is."""

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

import psutil

from affix.cluster.launch.ray_local import (
    DEFAULT_OBJECT_STORE,
    RaySession,
    kill_trees,
    prepare_environment,
)


class LocalNodes:
    """A cluster of several nodes on this machine, each with its own tiers.

    This process is connected to the head node, which has no CPUs unless given some. Processes
    that inherit its environment can join at `address`.
    """

    def __init__(
        self, *, head_cpus: int = 0, object_store_memory: int = DEFAULT_OBJECT_STORE
    ) -> None:
        self._head_cpus = head_cpus
        self._object_store_memory = object_store_memory
        self._nodes: dict[str, Any] = {}
        self._session = RaySession()

    def __enter__(self) -> "LocalNodes":
        prepare_environment()
        import ray
        from ray.cluster_utils import Cluster

        with contextlib.ExitStack() as undo:
            undo.enter_context(self._session)
            self._cluster = Cluster(
                shutdown_at_exit=False, enable_token_auth=os.environ["RAY_AUTH_MODE"] == "token"
            )
            self.head = self._add(
                num_cpus=self._head_cpus,
                include_dashboard=False,
                temp_dir=self._session.folder,
                # Notices a dead node in about 4 seconds rather than 14.
                _system_config={"health_check_initial_delay_ms": 0, "health_check_period_ms": 700},
            )
            self.address: str = self._cluster.address
            ray.init(address=self.address, log_to_driver=False, logging_level=logging.ERROR)
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def add_node(self, num_cpus: int = 2, resources: Mapping[str, float] | None = None) -> str:
        """Returns the new node's id."""
        return self._add(num_cpus=num_cpus, resources=dict(resources or {}))

    def kill_node(self, node_id: str) -> None:
        """Ends all the node's processes at once, as a power cut would."""
        processes = self._nodes.pop(node_id).all_processes.values()
        kill_trees([psutil.Process(info.process.pid) for infos in processes for info in infos])

    def _add(self, **options: Any) -> str:
        with self._session.starting(forward_logs=False):
            node = self._cluster.add_node(object_store_memory=self._object_store_memory, **options)
        self._nodes[node.node_id] = node
        return str(node.node_id)
