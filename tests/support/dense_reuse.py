"""Span reuse done the slow way, in transformers: one long sequence, with a mask and positions.

Each shared segment brings a copy of its lead-in and whole encoding, which attends only to itself.
Private tokens and anchors attend to each other and to the slices' other tokens.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from affix.engine.requests.layout import Shared
from support.tiny_models import reference_model

_LLADA_NAMES = {
    "transformer.wte": "embed_tokens",
    "transformer.ln_f": "norm",
    "model.transformer.ff_out": "lm_head",
    "transformer.blocks": "layers",
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "attn_out": "self_attn.o_proj",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
    **{f"{name}_proj": f"self_attn.{name}_proj" for name in "qkv"},
}


@cache
def dense_model(source):
    """LLaDA is Llama and Dream is Qwen2, once the mask is ours."""
    name = getattr(source, "name", "")
    if name not in ("llada-tiny", "dream-tiny"):
        model = reference_model(source)
    else:
        config = json.loads((source / "config.json").read_text())
        weights = load_file(source / "model.safetensors")
        if name == "llada-tiny":
            for old, new in _LLADA_NAMES.items():
                weights = {key.replace(old, new): value for key, value in weights.items()}
        shape = AutoConfig.for_model(
            "llama" if name == "llada-tiny" else "qwen2",
            hidden_size=64,
            intermediate_size=160,
            num_hidden_layers=3,
            num_attention_heads=4,
            num_key_value_heads=config.get("num_key_value_heads", 4),
            **{key: config[key] for key in ("vocab_size", "rms_norm_eps", "rope_theta")},
        )
        model = AutoModelForCausalLM.from_config(shape).eval().requires_grad_(False)
        model.load_state_dict(weights)
    if model.config.model_type not in ("falcon", "mpt"):
        model.set_attn_implementation("eager")
    return model


@dataclass
class Dense:
    logits: torch.Tensor
    """By position; NaN where nothing was computed in context."""
    drawn: torch.Tensor | None
    """The attention that each span token draws from the asking positions."""


def dense_reuse(
    source,
    layout,
    generated,
    anchors=(),
    *,
    causal,
    asking=None,
    anchors_only=False,
    scored=None,
    depth=None,
    block=1,
):
    """`scored`: the one span that `drawn` is taken over, in place of all.

    `block`: a causal token sees the whole of its own, as counted where it was encoded.
    """
    model = dense_model(source)
    learned = model.config.model_type == "gpt2"
    offset = layout.prompt_end + len(generated)
    placed = [(part, part.position) for part in layout.prompt]
    placed += [(part, part.position + offset) for part in layout.suffix]

    # A row is (token, position, group, read). Group 0 is the request; `read` rows are its spans.
    rows = [(token, layout.prompt_end + i, 0, False) for i, token in enumerate(generated)]
    index = 0
    for group, (part, position) in enumerate(placed, 1):
        shared = isinstance(part, Shared)
        for i, token in enumerate(part.tokens):
            if not shared or index + i in anchors:
                rows.append((token, position + i, 0, False))
        lead_in = part.encoding.lead_in.tokens if shared and part.encoding.lead_in else ()
        if learned and lead_in:  # It opens the context, and is cut where the span begins.
            rows += [(token, i, group, False) for i, token in enumerate(lead_in[:position])]
        elif lead_in:
            first = position - part.start - len(lead_in)
            rows += [(token, first + i, group, False) for i, token in enumerate(lead_in)]
        for i, token in enumerate(part.encoding.tokens if shared else ()):
            at = position - part.start + i
            if learned and at < 0:
                continue
            read = part.start <= i < part.end and index + i - part.start not in anchors
            at = i if learned and i < part.encoding.head and position >= part.start else at
            rows.append((token, at, group, read and not anchors_only))
        index += len(part)
    rows.sort(key=lambda row: (row[2] == 0, row[2], row[1]))
    tokens, positions, groups, read = map(torch.tensor, zip(*rows, strict=True))

    own = groups == 0
    sliced = torch.zeros_like(own)
    for group, (part, position) in enumerate(placed, 1):
        sliced |= (groups == group) & (positions >= position) & (positions < position + len(part))
    sees = (groups[:, None] == groups) | (own[:, None] & read)
    if causal:
        shifts = [0, *(at - part.position + getattr(part, "shift", 0) for part, at in placed)]
        encoded_at = positions - torch.tensor(shifts)[groups][:, None]
        asker = encoded_at.diagonal()[:, None]
        sees &= asker // block >= encoded_at // block
        # A lead-in is computed before any span is put behind it.
        starts = [getattr(getattr(part, "encoding", None), "offset", 0) for part, _ in placed]
        start = torch.tensor([0, *starts])[groups][:, None]
        sees &= (asker >= start) | (encoded_at < start) | (block == 1)
    later = None
    if depth:  # From that layer on, the request reads the spans' own copies of its anchors.
        is_anchor = torch.isin(positions, positions[~own & sliced & ~read])
        later = ((groups[:, None] == groups) & ~(own & is_anchor)) | (own[:, None] & sliced)
        later &= positions[:, None] >= positions
    result = _forward(model, tokens, positions, sees, asking is not None, depth, later)
    logits = torch.full((int(positions[own].max()) + 1, result.logits.shape[-1]), torch.nan)
    logits[positions[own]] = result.logits[0, own]
    if asking is None:
        return Dense(logits, None)
    askers = own & torch.isin(positions, torch.tensor(list(asking)))
    if scored:
        read &= groups == layout.segments.index(scored) + 1
    shares = torch.cat(result.attentions[:depth])[:, :, askers][..., read].double()
    return Dense(logits, (shares / shares.sum(-1, keepdim=True)).nan_to_num(0).sum((0, 1, 2)))


def _forward(model, tokens, positions, sees, attentions, depth=None, later=None):
    config = model.config
    distance = (positions[:, None] - positions).abs()

    def additive(allowed):
        return torch.where(allowed, 0.0, torch.finfo(torch.float32).min)[None, None]

    mask = additive(sees)
    if config.model_type == "modernbert":
        near = additive(sees & (distance <= config.local_attention // 2))
        mask = {"full_attention": mask, "sliding_attention": near}
    elif config.model_type in ("gemma3_text", "gemma4_text", "gpt_oss"):
        near = additive(sees & (distance < config.sliding_window))
        mask = {"full_attention": mask, "sliding_attention": near}
    elif config.model_type == "mistral":
        mask = additive(sees & (distance < config.sliding_window))
    arguments = {"attention_mask": mask, "output_attentions": attentions}
    if depth:
        with ExitStack() as hooks:
            for layer in model.model.layers[depth:]:
                hooks.enter_context(
                    layer.register_forward_pre_hook(
                        lambda _, args, named: (args, named | {"attention_mask": additive(later)}),
                        with_kwargs=True,
                    )
                )
            return model(tokens[None], position_ids=positions[None], **arguments)
    if config.model_type != "mpt":
        return model(tokens[None], position_ids=positions[None], **arguments)

    # MPT takes no positions: its bias goes by a key's index, so give it ours.
    stack = model.transformer
    slopes = type(stack).build_mpt_alibi_tensor(stack, config.n_heads, 2)[:, :, :1]
    stack.build_mpt_alibi_tensor = lambda *_, **__: -slopes * positions
    try:
        return model(tokens[None], use_cache=False, **arguments)
    finally:
        del stack.build_mpt_alibi_tensor
