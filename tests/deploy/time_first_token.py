"""Times a first token whose span is on another host. It needs root.

PYTHONPATH=tests python tests/deploy/time_first_token.py MODEL
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download

from support.http_calls import fresh, sources, span, text
from support.plain_cluster import plain_cluster

DOCUMENT = "The ferry to the islands leaves the north pier at twenty to eight each morning. " * 64
ROUNDS = 9


def time_rounds(cluster):
    """Requests go to the two decoders in turn: one computes, the other fetches, both then hit."""
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        salt = fresh()
        for turn in range(4):
            prompt = [span(DOCUMENT), text(f"{turn}. When does it leave?")]
            began = time.perf_counter()
            answer = cluster.complete({"prompt": prompt, "max_tokens": 1, "cache_salt": salt})
            seconds[sources(answer)[0]].append(time.perf_counter() - began)
            time.sleep(1 if turn == 0 else 0.1)  # For the span to reach its host's tier.
    return seconds, answer["usage"]["prompt_tokens"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub name")
    model = parser.parse_args().model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with (
        tempfile.TemporaryDirectory() as folder,
        plain_cluster(model, Path(folder), routing="round-robin", dtype="float32") as cluster,
    ):
        seconds, tokens = time_rounds(cluster)
    print(f"First token after {tokens} tokens, by where the span came from:")
    for source, times in seconds.items():
        median, least, most = (1000 * of(times) for of in (statistics.median, min, max))
        print(f"  {source}: {median:.0f} ms ({least:.0f} to {most:.0f}, {len(times)} times)")


if __name__ == "__main__":
    main()
