"""LoRA adapters that peft makes and saves, with random factors."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch

from support.tiny_models import reference_model


def peft_model(source, seed=0, spread=0.1, **options):
    """`options` are `LoraConfig`'s."""
    from peft import LoraConfig, get_peft_model

    options = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | options
    model = get_peft_model(reference_model(source), LoraConfig(**options))
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        if "lora_" in name:
            tensor.data.normal_(0, spread, generator=generator)
    return model.eval().requires_grad_(False)


def saved_adapter(source, **options):
    """The folder and the model, made once per test session. Copy the folder before changing it."""
    return _saved(source, json.dumps(options, sort_keys=True))


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="affix-adapters-")


@cache
def _saved(source, options):
    folder, model = tempfile.mkdtemp(dir=_scratch().name), peft_model(source, **json.loads(options))
    model.save_pretrained(folder, save_embedding_layers=False)
    return Path(folder), model
