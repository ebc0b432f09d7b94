"""The kernel that rotates and writes KV, against rotation by complex numbers."""

import pytest
import torch

from support.dense_attention import TOLERANCE, rotate
from support.triton_devices import on_both_devices

# isort: split
from affix.engine.attention.triton.store import store_launch
from affix.engine.models.ops import rotation


@on_both_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rotary"),
    [(28, 4, 128, True), (9, 3, 24, True), (5, 1, 8, True), (2, 2, 15, False)],
)
def test_queries_turn_in_place_and_only_their_slots_are_written(
    device, dtype, heads, kv_heads, head_dim, rotary
):
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(3, heads + 2 * kv_heads, head_dim, generator=generator).to(dtype)
    positions, slots = torch.tensor([0, 7, 30]), torch.tensor([9, 2, 3])
    frequencies = 0.7 ** torch.arange(head_dim // 2.0)
    expected = qkv.double().transpose(0, 1)
    turn = None
    if rotary:
        expected[:-kv_heads] = rotate(expected[:-kv_heads], positions, frequencies)
        turn = rotation(positions.to(device), frequencies.to(device))
    expected_kv = torch.full((2, kv_heads, 10, head_dim), 5.0, dtype=torch.float64)
    qkv, kv = qkv.to(device), expected_kv.to(device, dtype)
    expected_kv.flatten(0, 1)[:, slots] = expected[heads:]

    store_launch(qkv, turn, kv, slots.to(device)).run(qkv.device)

    close = dict.fromkeys(["atol", "rtol"], TOLERANCE[dtype])
    queries = qkv[:, :heads].cpu().double()
    torch.testing.assert_close(queries, expected[:heads].transpose(0, 1), **close)
    torch.testing.assert_close(kv.cpu().double(), expected_kv, **close)


@on_both_devices
def test_a_latent_is_turned_and_written_as_the_only_part(device):
    heads = torch.randn(2, 4, 40, generator=torch.Generator().manual_seed(0)).to(device)
    slots = torch.tensor([3, 1], device=device)
    turn = rotation(slots, 0.7 ** torch.arange(20.0, device=device))
    expected = rotate(heads.cpu().transpose(0, 1), [3, 1], 0.7 ** torch.arange(20.0)).float()
    kv = torch.zeros(1, 1, 4, 40, device=device)
    store_launch(heads, turn, kv, slots).run(heads.device)
    torch.testing.assert_close(heads[:, :3].cpu().transpose(0, 1), expected[:3])
    torch.testing.assert_close(kv[0, 0, slots].cpu(), expected[3])
