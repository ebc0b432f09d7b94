"""How tensor parallelism divides a model among ranks. It imports without torch."""

from dataclasses import dataclass, replace

from affix.engine.errors import ModelError
from affix.engine.models.spec import ModelSpec

# Integer weights can be cut only between their blocks.
_INTEGER_UNIT = 32


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's share: some heads, and a stretch of each MLP, each expert and the vocabulary."""

    rank: int = 0
    size: int = 1

    @property
    def all(self) -> list["Shard"]:
        return [Shard(rank, self.size) for rank in range(self.size)]

    def part(self, total: int, unit: int = 1) -> range:
        units = -(-total // unit)
        start, end = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(end, total))

    def kv_heads(self, total: int) -> range:
        """With fewer than there are ranks, several ranks have the same one."""
        own = self.part(total)
        return own or range(own.start, own.start + 1)

    def inner(self, spec: ModelSpec, size: int) -> range:
        return self.part(size, _unit(spec))

    def heads_of(self, spec: ModelSpec) -> ModelSpec:
        """The model as this rank's attention and KV pool see it."""
        own = self.part(spec.heads)
        attention = tuple(
            replace(layer, slopes=layer.slopes and layer.slopes[own.start : own.stop])
            for layer in spec.attention
        )
        kv_heads = len(self.kv_heads(spec.kv_heads))
        return replace(spec, heads=len(own), kv_heads=kv_heads, attention=attention)


def check_divides(spec: ModelSpec, size: int) -> None:
    if size > 1 and (spec.names.sinks or not spec.uniform_cache):
        raise ModelError(f"--tensor-parallel-size is not supported for {spec.family} models")
    sizes = [each for each in range(1, spec.heads + 1) if _divides(spec, each)]
    if size not in sizes:
        raise ModelError(
            f"--tensor-parallel-size {size} can't divide {spec.name}, with its {spec.heads} heads "
            f"and {spec.kv_heads} KV heads; the sizes that can are {', '.join(map(str, sizes))}"
        )


def _divides(spec: ModelSpec, size: int) -> bool:
    unit, inner = _unit(spec), min(spec.mlp_size, spec.experts.size if spec.experts else 1 << 30)
    whole_heads = not spec.heads % size and not (spec.kv_heads % size and size % spec.kv_heads)
    whole_blocks = not spec.heads // size * spec.head_dim % unit and inner // unit >= size
    return size == 1 or (whole_heads and whole_blocks)


def _unit(spec: ModelSpec) -> int:
    return _INTEGER_UNIT if spec.integer_bits else 1
