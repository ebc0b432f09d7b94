"""Two routers over the same replicas."""

import threading
from contextlib import aclosing

import pytest

from affix.cluster.routing.backend import RoutedBackend
from affix.cluster.routing.interface import OverloadedError
from affix.cluster.routing.router import RequestRouter
from affix.engine.requests.request import Reuse
from support.local_cluster import until
from support.replica_rig import on_rig


@on_rig(replicas=2)
async def test_each_counts_what_the_other_has_sent(rig):
    router, go = RequestRouter("ttft", max_queue=1, wait_seconds=60), threading.Event()
    router.update(dict(rig.addresses))
    await until(lambda: len(router.replicas) == 2)
    other = RoutedBackend(router, await router.info())
    for loop in rig.loops.values():  # Requests stay unfinished after their first token.

        def held(plan, execute=loop._engine._executor.execute):
            assert plan.chunks[0].start == 0 or go.wait(60)
            return execute(plan)

        loop._engine._executor.execute = held

    def asking(backend):
        return aclosing(backend.generate([rig.prepared(rig.request(reuse=Reuse(cache=False)))]))

    try:
        async with asking(rig.backend) as first, asking(other) as second, asking(other) as third:
            [taken] = {output.replica for output in await anext(first)}
            await until(lambda: router.replicas[taken].unfinished == 1)
            assert {output.replica for output in await anext(second)} == {"r0", "r1"} - {taken}
            with pytest.raises(OverloadedError):
                await anext(third)
            go.set()
        for each in (*router.replicas.values(), *rig.router.replicas.values()):
            await until(lambda each=each: (each.view.requests, each.view.queued_tokens) == (0, 0))
    finally:
        go.set()
        await router.close()
