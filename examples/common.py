"""What the examples share: where the server is, and how an answer is printed."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

URL = os.environ.get("AFFIX_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/v1")
API_KEY = os.environ.get("AFFIX_API_KEY") or "none"
DATA = Path(__file__).parent / "data"


def show(label: str, send: Callable[..., dict[str, Any]], *args: Any, **options: Any) -> None:
    start = time.perf_counter()
    response = send(*args, **options)
    seconds = time.perf_counter() - start
    choice, usage = response["choices"][0], response["usage"]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    print(f"{label}\n  {' '.join(text.split())}")
    print(f"  [{seconds:.2f} s; {cached} of {usage['prompt_tokens']} prompt tokens cached]\n")
