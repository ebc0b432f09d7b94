"""`affix bench`: each benchmark is a module, imported only when it is chosen."""

import argparse
import importlib
import sys

BENCHMARKS = {
    "speed": ("latency.speed", "Affix beside other engines and this machine's limit"),
    "ttft": ("latency.speed", "another name for `speed`"),
    "edits": ("latency.edits", "the first token after an agent edits its prompt, with --discover"),
    "images": ("latency.images", "the first token over cached images in a new order, and its KL"),
    "random-gguf": ("latency.random_gguf", "write a published shape's GGUF file, for `speed`"),
    "speculation": ("latency.speculation", "decoding with drafts and without"),
    "adapters": ("latency.adapters", "a batch that mixes LoRA adapters, beside the base model's"),
    "quantization": ("quality.quantization", "the KL and memory of rounded weights and KV"),
    "ranks": ("latency.ranks", "the time and memory of tensor parallelism"),
    "costs": ("latency.costs", "the cost profile that `affix simulate` models latency with"),
    "diffusion": ("diffusion.cli", "diffusion decoding with and without span reuse"),
    "collections": ("serving.collections", "the time and memory of syncing and matching a corpus"),
    "discovery": ("serving.discovery", "how much of agents' and splitters' prompts is reused"),
    "policies": ("serving.policies", "how fast the simulator replays and the router decides"),
    "tiers": ("latency.tiers", "first token from the device, host and disk tiers"),
    "serve": ("serving.serve", "a seeded load on any OpenAI-compatible server"),
    "routing": ("serving.routing", "routing policies over several hosts, beside the simulator"),
    "start": ("serving.start", "a server's warm start, beside a bare engine's load"),
    "fairness": ("serving.fairness", "a short request's time beside another tenant's heavy use"),
    "soak": ("serving.soak", "a long load while processes are killed and files are damaged"),
    "gpu": ("gpu.cli", "check the Triton kernels, then time them at 7B shapes"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "benchmarks:\n" + "\n".join(
        f"  {name:<14}{summary}" for name, (_, summary) in BENCHMARKS.items()
    )
    parser.add_argument("benchmark", choices=BENCHMARKS, metavar="BENCHMARK", help="one from below")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="see BENCHMARK --help")


def run(args: argparse.Namespace) -> int | None:
    module_name, summary = BENCHMARKS[args.benchmark]
    module = importlib.import_module(f"affix.bench.{module_name}")
    parser = argparse.ArgumentParser(prog=f"affix bench {args.benchmark}", description=summary)
    module.add_arguments(parser)
    status: int | None = module.run(parser.parse_args(args.options))
    return status


def main() -> int | None:
    """`python -m affix.bench`, for machines that have neither Ray nor the `affix` command."""
    parser = argparse.ArgumentParser(prog="python -m affix.bench")
    add_arguments(parser)
    try:
        return run(parser.parse_args())
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
