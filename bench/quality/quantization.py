"""What rounding the weights or the KV costs in KL, and what it saves in memory."""

import argparse
import gc
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from affix.bench.common.documents import real_tokens
from affix.bench.common.engine_options import positive
from affix.engine import Engine, Layout, Request
from affix.engine.errors import ModelError
from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.tables import aligned

_VARIANTS: dict[str, dict[str, str]] = {
    "float32": {"dtype": "float32"},
    "int8 KV": {"dtype": "float32", "kv_dtype": "int8"},
    "int4 KV": {"dtype": "float32", "kv_dtype": "int4"},
    "int8 weights": {"quantization": "int8"},
    "int4 weights": {"quantization": "int4"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="in floating point (default: %(default)s)")
    add("--also", action="append", default=[], metavar="MODEL", help="a quantized copy of it")
    add("--text", type=Path, help="a text file (default: Python's language reference)")
    add("--tokens", type=positive, default=1024, help="default: %(default)s")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    variants = {name: {"model": args.model, **options} for name, options in _VARIANTS.items()}
    variants |= {Path(model).name: {"model": model} for model in args.also}
    results, exact = {}, None
    for name, options in tqdm(variants.items(), leave=False, disable=None):
        try:
            scores, size = _measure(options, args.text, args.tokens)
        except ModelError as error:
            if "kv_dtype" not in options:
                raise
            print(f"Leaving out {name}: {error}", file=sys.stderr)
            continue
        gc.collect()  # Or the next model would load beside this one.
        exact = scores if exact is None else exact
        if scores.shape != exact.shape:
            raise ValueError(f"{name} has another vocabulary than {args.model}")
        results[name] = {
            "kl": float((exact.exp() * (exact - scores)).sum(-1).mean()),
            "same_top": float((exact.argmax(-1) == scores.argmax(-1)).float().mean()),
            "weights_gib": size / 2**30,
        }
    if args.json:
        print(json.dumps(results, indent=2))
        return
    forms = ("{:.4f}", "{:.1%}", "{:.2f} GiB")
    rows = [[name, *map(str.format, forms, own.values())] for name, own in results.items()]
    print(aligned([["", "KL", "Same top", "Weights, about"], *rows]))


def _measure(options: Mapping[str, Any], text: Path | None, length: int) -> tuple[Tensor, int]:
    """The log probabilities, and about how many bytes the weights take."""
    with Engine(**options) as engine:
        if engine.info.diffusion:
            raise ValueError("this benchmark needs a causal model")
        first, *rest = real_tokens(engine.prompts.tokenizer, text, length + 1)
        logits = engine.logits(Request(Layout.of_tokens([first])), rest)
    size = engine.spec.weight_bytes(4 if engine.spec.stored_dtype == "float32" else 2)
    return logits.cpu().log_softmax(-1), size
