"""The recurrent layers' Triton kernels, and torch's chunks, against the definition."""

import pytest
import torch

from affix.engine.attention.interface import Scan
from support.recurrence import by_tokens, random_recurrence
from support.triton_devices import on_both_devices

# A snapshot, a branch from it, drafts, a step in place, a new sequence, and a span that is
# encoded and then composed.
SCANS = [
    Scan(35, -1, 0),
    Scan(2, 0, 1),
    Scan(17, 0, 0),
    Scan(1, 2, 3),
    Scan(1, 3, 2),
    Scan(1, 4, 4),
    Scan(2, -1, 5),
    Scan(18, 6, 6, 7),
    Scan(2, 6, 8, 7, 8),
]


def test_scans_that_share_no_slot_are_chains_of_their_own():
    *_, table = random_recurrence(True, 1, 1, 4, 4, SCANS)
    assert table[:, -1].tolist() == [3, 0, 0, 2, 0, 1, 1, 2, 0]


@on_both_devices
@pytest.mark.parametrize("sizes", [(True, 4, 2, 24, 40), (False, 3, 1, 16, 16)])
def test_scans_equal_the_definition(sizes, device):
    from affix.engine.models.recurrent_triton import scan_launches

    layer, inputs, rates, states, table = random_recurrence(*sizes, SCANS, device)
    expected = by_tokens(layer, inputs, rates, states, table)
    in_torch, y = states.clone(), torch.empty_like(expected[0])
    for launch in scan_launches(layer, inputs, rates, states, table, y):
        launch.run(y.device)
    torch.testing.assert_close((y, states), expected, atol=1e-4, rtol=1e-4)
    y = layer._scan(inputs, rates, in_torch, table)
    torch.testing.assert_close((y, in_torch), expected, atol=1e-4, rtol=1e-4)
