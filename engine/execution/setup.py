"""From a model's description to a running executor, the same on every rank."""

from dataclasses import dataclass

import torch

from affix.engine import sizing
from affix.engine.models.hardware import release_freed_memory
from affix.engine.models.loading import load_model
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.spec import ModelSpec
from affix.engine.models.transformer import Model


@dataclass(frozen=True, slots=True)
class Setup:
    spec: ModelSpec
    dtype: str
    kv_dtype: str
    device_cache: int | None
    page_size: int
    random_weights: bool

    def load(self, device: torch.device, ranks: Ranks = ALONE) -> tuple[Model, int]:
        """This rank's share of the model, and the pages that it has room for."""
        model = load_model(self.spec, device, self.dtype, self.random_weights, ranks)
        release_freed_memory()
        token_bytes = model.spec.kv_shape(self.kv_dtype).bytes_per_token
        size = ranks.shard.size
        return model, sizing.pool_pages(
            self.device_cache, token_bytes, self.page_size, device, size
        )
