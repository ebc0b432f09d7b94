"""The grouped product, against each visit's own."""

import pytest
import torch

from support.blocks import KINDS, random_blocks
from support.triton_devices import on_both_devices

# isort: split
from affix.engine.models.formats import dense, integer
from affix.engine.models.formats.grouped_triton import TritonGrouped
from affix.engine.models.formats.interface import Routes
from support.engines import new_engine, request, text

EXPERTS, OUTPUTS, INPUTS = 5, 37, 70


@on_both_devices
@pytest.mark.parametrize(("rows", "kind"), [(1, None), (70, None), *((9, each) for each in KINDS)])
def test_only_chosen_experts_are_read(device, rows, kind):
    generator = torch.Generator().manual_seed(0)
    blocks, weights = random_blocks(EXPERTS * OUTPUTS, INPUTS, *kind or KINDS[0])
    stored = blocks if kind else weights.float()
    (blocks.factors if kind else stored)[2 * OUTPUTS : 3 * OUTPUTS] = torch.nan
    choices = torch.tensor([0, 1, 3, 4])[torch.randint(4, (rows, 2), generator=generator)]
    choices[:, 0] = 4  # More than a tile's worth.
    routes = Routes.of(choices.to(device), EXPERTS)
    product = TritonGrouped(stored.to(device), OUTPUTS, None, False)
    for count in (rows, 2 * rows):
        x = torch.randn(count, INPUTS, generator=generator)
        own = weights.view(EXPERTS, OUTPUTS, -1)[choices.flatten()]
        expected = (own @ x.double().repeat_interleave(2 * rows // count, 0)[..., None])[..., 0]
        ours = product(x.to(device), routes).cpu().double()
        torch.testing.assert_close(ours, expected, atol=1e-5 * expected.abs().max(), rtol=0)


@on_both_devices
@pytest.mark.parametrize(("family", "quantization"), [("granitemoe", None), ("mixtral", "int4")])
def test_a_model_loads_its_experts_for_it(device, family, quantization, monkeypatch):
    asked = request(text(1, 5))
    expected = new_engine(family, device="cpu", quantization=quantization).logits(asked)
    for module in (dense, integer):
        monkeypatch.setattr(module, "runs_triton", lambda device: True)
    engine = new_engine(family, device=device, quantization=quantization)
    assert isinstance(engine._executor._model.weights.layers[0].mixture.up, TritonGrouped)
    torch.testing.assert_close(engine.logits(asked).cpu(), expected, atol=5e-4, rtol=0)
