"""The options of a command that runs an engine in its own process."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from affix.policies import DEFAULT_EVICTION
from affix.utils.option_types import argument_type, integer, names
from affix.utils.sizes import parse_size

if TYPE_CHECKING:
    from affix.engine.engine import Engine

positive = argument_type(integer(1))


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
    add("--kv-dtype", default="auto", choices=["auto", "int8"])
    add("--threads", type=positive, help="CPU threads (default: torch's)")
    add("--device-cache", type=argument_type(parse_size), metavar="SIZE", help="like 2GiB")


def open_engine(
    args: argparse.Namespace,
    random_weights_at: Path | None = None,
    eviction: str = DEFAULT_EVICTION,
    speculative_tokens: int = 0,
    tensor_parallel_size: int = 1,
) -> "Engine":
    from affix.engine.engine import Engine

    return Engine(
        random_weights_at or args.model,
        revision=args.revision,
        device=args.device,
        dtype=args.dtype,
        threads=args.threads,
        device_cache=args.device_cache,
        eviction=eviction,
        random_weights=random_weights_at is not None,
        quantization=args.quantization,
        kv_dtype=args.kv_dtype,
        speculative_tokens=speculative_tokens,
        tensor_parallel_size=tensor_parallel_size,
    )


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
