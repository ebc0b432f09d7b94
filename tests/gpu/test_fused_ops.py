"""The kernels that join two operations or move slots, against torch's own on the CPU."""

import pytest
import torch
from torch.nn import functional

from support.dense_attention import TOLERANCE
from support.triton_devices import CUDA, on_both_devices

# isort: split
from affix.engine.models.ops_triton import add_norm_launch, gate_launch
from affix.kvstore.transfer.slots_triton import move_slots

in_each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


def noise(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_near(ours, expected):
    tolerance = TOLERANCE[ours.dtype]
    torch.testing.assert_close(ours.cpu().double(), expected, atol=tolerance, rtol=tolerance)


@on_both_devices
@in_each_type
@pytest.mark.parametrize("width", [24, 3584])
def test_the_residual_is_added_to_in_place_and_normed(device, dtype, width):
    (residual, update), weight = noise(2, 3, width, dtype=dtype), noise(width, dtype=dtype)
    added = residual.double() + update.double()
    residual, update, gains = (each.to(device) for each in (residual, update, weight))
    add_norm_launch(residual, update, gains, 0.1, out := torch.empty_like(update)).run(out.device)
    assert_near(residual, added)
    assert_near(out, functional.rms_norm(added, (width,), weight.double(), 0.1))


@on_both_devices
@in_each_type
@pytest.mark.parametrize("gelu", [False, True])
def test_gates(device, dtype, gelu):
    x = 3 * noise(3, 2 * 1100, dtype=dtype)
    gate, up = x.double().chunk(2, 1)
    gate_launch(x.to(device), gelu, out := x.new_empty(3, 1100, device=device)).run(out.device)
    opened = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
    assert_near(out, opened * up)


@on_both_devices
@pytest.mark.parametrize("row", [30, 148, 256])
def test_slots_are_gathered_and_scattered(device, row):
    generator = torch.Generator().manual_seed(0)
    before = torch.randint(256, (2, 2, 3, 90, row), dtype=torch.uint8, generator=generator)
    sources, targets = torch.randperm(90, generator=generator).view(2, 45)
    kv = before.to(device, copy=True)
    move_slots(kv, sources.to(device), packed := kv.new_empty(2, 2, 3, 45, row), into_pool=False)
    move_slots(kv, targets.to(device), packed, into_pool=True)
    assert torch.equal(packed.cpu(), before[..., sources, :])
    assert torch.equal(kv.cpu(), before.index_copy(3, targets, before[..., sources, :]))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=CUDA)])
def test_slots_past_two_billion_words(device):
    kv = torch.empty(1, 2, 4, 5 << 20, 256, dtype=torch.uint8, device=device)
    slots, packed = torch.tensor([7, (5 << 20) - 1], device=device), kv.new_empty(1, 2, 4, 2, 256)
    move_slots(kv, slots, packed.random_(), into_pool=True)
    assert torch.equal(kv[..., slots, :], packed)
