"""A diffusion model fills a gap, reading one cached document that comes after the gap."""

import sys
from typing import Any

import httpx
from common import API_KEY, DATA, URL, show

GAPS = [
    ("The lighthouse was built from", "."),
    ("The keepers' cottage is now a", "."),
    ("The cliff path is closed to", " in spring."),
]


def fill(before: str, after: str, document: str) -> dict[str, Any]:
    response = httpx.post(
        f"{URL}/v1/completions",
        headers={"Authorization": f"Bearer {API_KEY}"},
        timeout=600,
        json={
            "prompt": before,
            "suffix": [
                {"type": "text", "text": after + "\n\n"},
                {"type": "text", "text": document, "span": True},
            ],
            "max_tokens": 1,  # The gap's length.
            "temperature": 0,
        },
    )
    answer: dict[str, Any] = response.json()
    if "error" in answer:
        sys.exit(answer["error"]["message"])
    return answer


def main() -> None:
    document = (DATA / "island" / "lighthouse.txt").read_text("utf-8")
    for before, after in GAPS:
        show(f"{before} ___{after}", fill, before, after, document)


if __name__ == "__main__":
    main()
