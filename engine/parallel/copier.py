"""Copies between all the ranks' pools and whole blocks, so stored KV serves any number of ranks."""

import threading
from collections.abc import Callable, Sequence

from affix.engine.models.sharding import Shard
from affix.engine.parallel.messages import ReadPages, WritePages
from affix.engine.parallel.team import Team
from affix.kvstore.items import KVShape
from affix.kvstore.tiers.block import Bytes, empty_bytes
from affix.kvstore.transfer.copier import Copier, Loads


class TeamCopier:
    """The other ranks finish each step before the first does, so their copies need no ordering."""

    def __init__(self, own: Copier, team: Team, shape: KVShape) -> None:
        self.shape = shape
        self._own, self._team = own, team
        self._line = threading.Lock()
        held = [shard.kv_heads(shape.kv_heads) for shard in Shard(0, team.others.stop).all]
        self._heads = [slice(heads.start, heads.stop) for heads in held]
        self._distinct = [rank for rank in team.others if held[rank] != held[rank - 1]]

    def read(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        def gather() -> Bytes:
            data = empty_bytes(self.shape, tokens)
            data[:, :, self._heads[0]] = read_own()
            with self._line:
                self._team.send("copies", dict.fromkeys(self._distinct, ReadPages(pages, tokens)))
                for rank in self._distinct:
                    data[:, :, self._heads[rank]] = self._team.receive("copies", rank)
            return data

        read_own = self._own.read(pages, tokens)
        return gather

    def snapshot(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        data = self.read(pages, tokens)()
        return lambda: data

    def write(self, loads: Loads) -> Callable[[], None]:
        def share_of(rank: int) -> Loads:
            return [(data[:, :, self._heads[rank]], pages) for data, pages in loads]

        def scatter() -> None:
            write_own()
            shares = {rank: WritePages(share_of(rank)) for rank in self._team.others}
            with self._line:
                self._team.send("copies", shares)
                for rank in shares:
                    self._team.receive("copies", rank)

        write_own = self._own.write(share_of(0))
        return scatter
