import pytest
import torch

from affix.engine.models.formats.dense import DenseLinear, OneDnnLinear, onednn_packs
from affix.engine.models.formats.packed import Arena, NativeLinear
from support.kernels import PATHS, threads, use_path


@pytest.fixture(params=PATHS[1:])
def library(request, monkeypatch):
    return use_path(request.param, monkeypatch)


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def in_float64(layer, x):
    exact = DenseLinear(layer.weight.double(), layer.bias.double(), layer.activation, layer.gated)
    return exact(x.double())


@pytest.mark.parametrize("halved", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_every_height_equals_torch(library, halved, gated):
    weight = draw(2 * 163, 37).bfloat16().float() if halved else draw(2 * 163, 37)
    layer = DenseLinear(weight, draw(2 * 163), "silu" if gated else None, gated)
    packed = NativeLinear(layer, library, Arena())
    assert packed.weight.dtype == (torch.bfloat16 if halved else torch.float32)
    for rows in [*range(18), 200]:
        x = draw(rows, 37, seed=rows) / 6
        torch.testing.assert_close(packed(x).double(), in_float64(layer, x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("inputs", [37, 96])
@pytest.mark.parametrize("gated", [False, True])
def test_bfloat16_layers_lose_nothing_but_the_rounding_of_inputs(library, inputs, gated):
    layer = DenseLinear(
        draw(2 * 163, inputs).bfloat16(), draw(2 * 163), "silu" if gated else None, gated
    )
    packed = NativeLinear(layer, library, Arena())
    for rows in [*range(18), 300]:
        x = draw(rows, inputs, seed=rows) / 10
        expected = in_float64(layer, x.bfloat16() if library.paired else x)
        torch.testing.assert_close(packed(x).double(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations_are_accurate_everywhere(library, activation):
    layer = DenseLinear(torch.ones(1, 1), torch.zeros(1), activation)
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e20, -200, 200, 1e20])])[:, None]
    result = NativeLinear(layer, library, Arena())(x)
    torch.testing.assert_close(result.double(), in_float64(layer, x), atol=5e-7, rtol=5e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(monkeypatch, dtype):
    packed = NativeLinear(
        DenseLinear(draw(300, 64).to(dtype)), use_path("native", monkeypatch), Arena()
    )
    x = draw(150, 64, seed=1)
    with threads(3):
        together = packed(x)
    with threads(1):
        assert torch.equal(torch.cat([packed(rows) for rows in x.split([1, 2, 3, 144])]), together)


@pytest.mark.skipif(not onednn_packs(torch.float32), reason="torch was built without oneDNN")
def test_onednn_equals_torch():
    layer, x = DenseLinear(draw(48, 20), draw(48), "gelu", gated=True), draw(5, 20) / 4
    torch.testing.assert_close(OneDnnLinear(layer)(x), layer(x))
