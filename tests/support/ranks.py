"""Ranks as threads of this process, which start at once where processes take seconds."""

from concurrent.futures import ThreadPoolExecutor

import torch

from affix.engine.models.sharding import Shard
from affix.engine.parallel.collectives import DistributedRanks, open_rendezvous


def on_ranks(size, work):
    """What `work(ranks)` gives on each of them, joined by gloo."""
    place, cpu = open_rendezvous(), torch.device("cpu")
    with ThreadPoolExecutor(size) as threads:
        return list(
            threads.map(
                lambda shard: work(DistributedRanks(place.port, shard, cpu)), Shard(0, size).all
            )
        )
