"""The options of a command that runs an engine in its own process, and its results."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from affix.utils.option_types import argument_type, integer, names
from affix.utils.sizes import parse_size

if TYPE_CHECKING:
    from affix.engine.engine import Engine

positive = integer(1)


def listed(read: Callable[[str], object]) -> Callable[[str], object]:
    """An argparse type for values between commas, with repeats dropped."""

    def read_all(text: str) -> list[object]:
        return list(dict.fromkeys(read(item) for item in names(text) or [""]))

    return argument_type(read_all)


def add_engine_options(parser: argparse.ArgumentParser, model: str) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--model", default=model, help="as `affix serve` takes it (default: %(default)s)")
    add("--revision", help="the hub's branch, tag or commit")
    add("--device", default="auto")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    add("--quantization", choices=["int8", "int4"], help="round the weights as they load")
    add("--kv-dtype", default="auto", choices=["auto", "int8", "int4"])
    add("--threads", type=positive, help="CPU threads (default: torch's)")
    add("--device-cache", type=argument_type(parse_size), metavar="SIZE", help="like 2GiB")


def engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    """All but the model, under the names that `Engine` and `affix serve` share."""
    names = ("revision", "device", "dtype", "quantization", "kv_dtype", "threads", "device_cache")
    return {name: getattr(args, name) for name in names}


def open_engine(
    args: argparse.Namespace, random_weights_at: Path | None = None, **options: Any
) -> "Engine":
    """`options` are `Engine`'s. It neither drafts nor discovers unless they ask for it."""
    from affix.engine.engine import Engine

    defaults: dict[str, Any] = engine_settings(args) | {"speculative_tokens": 0, "discover": False}
    model = random_weights_at or args.model
    return Engine(model, random_weights=bool(random_weights_at), **defaults | options)


def describe_engine(engine: "Engine") -> dict[str, str | int]:
    import torch

    info = engine.info
    return {
        "model": engine.spec.name,
        "device": info.device,
        "dtype": info.dtype,
        **({"quantization": info.quantization} if info.quantization else {}),
        **({"kv_dtype": info.kv_dtype} if info.kv_dtype != info.dtype else {}),
        "threads": torch.get_num_threads(),
    }


def print_results(
    args: argparse.Namespace, setup: Mapping[str, object], figures: Mapping[Any, object], table: str
) -> None:
    """The figures with `--json`, and otherwise their table."""
    if args.json:
        print(json.dumps({**setup, **figures}, indent=2))
    else:
        print(", ".join(f"{name} {value}" for name, value in setup.items()), table, sep="\n")
