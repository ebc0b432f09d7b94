"""The recurrence by its definition, a token at a time in float64, and random layers for it."""

import torch
from torch.nn import functional

from affix.engine.models.recurrent import Recurrent, scan_table
from affix.engine.models.spec import Recurrence


def random_recurrence(delta_rule, heads, key_heads, key_dim, value_dim, scans, device="cpu"):
    """A layer, and its inputs, rates, states and table. Some heads forget at once, some never."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    shape = {"heads": heads, "key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim}
    sizes = Recurrence(delta_rule=delta_rule, taps=4, **shape)
    conv, decay = 0.5 * draw(4, sizes.channels), -torch.logspace(-3, 2, heads, device=device)
    bias, skip = (None, None) if delta_rule else (draw(sizes.channels), draw(heads))
    layer = Recurrent(sizes, None, conv, bias, decay, draw(heads), skip, None)
    rows = sum(scan.rows for scan in scans)
    inputs, rates = draw(rows, sizes.channels + 5)[:, :-5], draw(rows, heads * (1 + delta_rule))
    return layer, inputs, rates, draw(9, sizes.layer.cache.size), scan_table(scans, rows).to(device)


def by_tokens(layer, inputs, rates, states, table):
    """The results, and the states afterwards."""
    sizes, states, results = layer.sizes, states.double(), []
    shape, split = (sizes.heads, sizes.key_dim, -1), sizes.key_dim * sizes.value_size
    for first, rows, source, target, transition, prior, _ in table.tolist():
        state = states[source] if source >= 0 else torch.zeros_like(states[0])
        matrix, tail = state[:split].view(shape), state[split:].view(3, -1)
        mapping, earlier = (states[slot, :split].view(shape) for slot in (transition, prior))
        if prior >= 0 and sizes.delta_rule:
            matrix = matrix + mapping[..., : sizes.key_dim] @ earlier
        elif prior >= 0:
            matrix = matrix + mapping[:, :1, :1] * earlier
        mapping = mapping if prior < 0 <= transition else mapping.clone()
        for x, rate in zip(inputs[first:][:rows], rates[first:].double(), strict=False):
            window = torch.cat([tail, x[None]])
            bias, tail = 0 if layer.conv_bias is None else layer.conv_bias, window[1:]
            mixed = functional.silu((window * layer.conv).sum(0) + bias)
            keyed, v = mixed.tensor_split([2 * sizes.key_size])
            keyed = keyed.view(2, sizes.key_heads, 1, -1)
            q, k = keyed.repeat_interleave(sizes.heads // sizes.key_heads, 1)
            v = v.view(sizes.heads, 1, -1)
            step = functional.softplus(rate[-sizes.heads :] + layer.step_bias)
            matrix = matrix * (step * layer.decay).exp()[:, None, None]
            mapping *= (step * layer.decay).exp()[:, None, None]
            if sizes.delta_rule:
                q, k = (each / (each.square().sum(2, True) + 1e-6).sqrt() for each in (q, k))
                strength = rate[: sizes.heads, None, None].sigmoid()
                matrix = matrix + k.mT * strength * (v - k @ matrix)
                mapping -= k.mT * strength * (k @ mapping)
                results.append(q @ matrix / sizes.key_dim**0.5)
            else:
                matrix = matrix + k.mT * step[:, None, None] * v
                results.append(q @ matrix + layer.skip[:, None, None] * v)
        states[target] = torch.cat([matrix.flatten(), tail.flatten()])
    return torch.stack(results).flatten(1).float(), states.float()
