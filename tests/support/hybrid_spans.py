"""Ways for recurrent layers to take a span, done the slow way in transformers.

Attention always reads the span's own KV. Run as a program, it compares them, and Affix, with full
attention.
"""

import random
from contextlib import ExitStack
from functools import cache

import torch

from affix.engine.requests.layout import Shared
from support.engines import empty_engine, primed, request, text
from support.tiny_models import reference_model, tiny_model

# Each with how many of a span's last tokens it computes in context.
METHODS = [("replay", 16), ("replay", 64), ("last state", 1), ("last state", 16)]
_SEAM = 3
_model = cache(reference_model)


class _Unseen(int):
    """A row that leaves the state as it is. -1 is one of zeros."""


def full_logits(folder, tokens):
    return _model(folder)(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_greedy(family, asked, output):
    """Each token is transformers' likeliest, or ties with it."""
    logits = full_logits(tiny_model(family), asked.layout.tokens + output.tokens)
    logits = logits[len(asked.layout) - 1 : -1]
    assert (logits.amax(1) - logits[range(len(logits)), output.tokens]).max() < 2e-3


def reused_logits(folder, segments, replayed, method):
    """For the rows that the request computes: its own, and each span's last `replayed`."""
    tokens, positions, groups, read = [], [], [], []
    paths = [[]]  # Each is some rows that the recurrent layers go through, from no state.

    def add(some, first, group):
        rows = range(len(tokens), len(tokens) + len(some))
        tokens.extend(some), groups.extend([group] * len(some))
        positions.extend(range(first, first + len(some)))
        return list(rows)

    encodings = []
    for group, part in enumerate(segments, 1):
        own = len(part)
        if isinstance(part, Shared):
            own, encoding = min(len(part), replayed), part.encoding
            before = encoding.offset + part.start
            lead_in = encoding.lead_in.tokens if encoding.lead_in else ()
            encodings.append(rows := add(lead_in + encoding.tokens, part.position - before, group))
            read += (shared := rows[before : before + len(part) - own])
            if method == "composition":  # Its effect on any state, given its layers' inputs.
                # The rows before it reach its first ones through the convolution alone.
                seam = [_Unseen(-1)] * _SEAM + [*map(_Unseen, rows[:before])]
                paths[-1] += seam[-_SEAM:] + shared if shared else []
            elif method == "last state":
                paths.append(rows[:before] + shared)
        paths[-1] += add(part.tokens[len(part) - own :], part.position + len(part) - own, 0)

    positions, groups = torch.tensor(positions), torch.tensor(groups)
    sees = groups[:, None] == groups
    sees[:, read] |= (groups == 0)[:, None]
    mask = torch.where(sees & (positions[:, None] >= positions), 0, -torch.inf)[None, None]

    def mix(module, _, kwargs, output):
        for rows in filter(None, [*paths, *encodings]):  # An encoding's own result stands.
            unseen = torch.tensor([isinstance(row, _Unseen) for row in rows])
            rows = torch.tensor([*map(int, rows)])
            with _without_steps(module, unseen):
                mixed = module.forward(kwargs["hidden_states"][:, rows] * (rows >= 0)[:, None])
            output[:, rows[~unseen]] = mixed[:, ~unseen]
        return output

    def attend(_, args, kwargs):
        return args, kwargs | {"attention_mask": mask}

    model = _model(folder)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("linear_attn", "mamba")):
                hooks.enter_context(module.register_forward_hook(mix, with_kwargs=True))
            elif name.endswith("self_attn"):
                hooks.enter_context(module.register_forward_pre_hook(attend, with_kwargs=True))
        output = model(torch.tensor([tokens]), position_ids=positions[None], use_cache=False)
    return output.logits[0, groups == 0]


def _without_steps(mixer, rows):
    """Sends those rows' step and strength to zero, where the mixer's projections give them."""

    def silence(_, args, output):
        output[:, rows, -len(mixer.A_log) :] = -1e4

    hooks = ExitStack()
    for name in ("in_proj_a", "in_proj_b") if hasattr(mixer, "in_proj_a") else ("in_proj",):
        hooks.enter_context(getattr(mixer, name).register_forward_hook(silence))
    return hooks


def _compare(family, prompts=6, asked=32):
    folder, lead_in, engine = tiny_model(family), text(0, 100), empty_engine(family)
    totals = dict.fromkeys([*METHODS, ("Affix", 1)], 0.0)
    for seed in range(prompts):
        draw = random.Random(seed).getrandbits
        spans = [primed(draw(32), 160, lead_in) for _ in range(4)]
        opening, question = text(draw(32), 60), text(draw(32), asked)
        layout = request(opening, *spans, question).layout
        full = full_logits(folder, layout.tokens)[-asked:].log_softmax(-1)
        for method, rows in totals:
            if method == "Affix":
                own = engine.logits(request(opening, *spans, question[:1]), (*question[1:], 0))
            else:
                own = reused_logits(folder, layout.prompt, rows, method)[-asked:]
            divergence = (full.exp() * (full - own.log_softmax(-1))).sum(-1).mean()
            totals[method, rows] += float(divergence) / prompts
    for (method, rows), divergence in totals.items():
        print(f"{family:18}{method:13}{rows:3} replayed  KL {divergence:.4f}")


if __name__ == "__main__":
    _compare("qwen3_5_text")
    _compare("granitemoehybrid")
