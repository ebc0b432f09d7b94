"""Questions about documents that come in a new order each time, and are encoded only once."""

import argparse
import random
from pathlib import Path
from typing import Any

from common import API_KEY, DATA, URL, show
from openai import OpenAI

QUESTIONS = [
    "When does the last ferry leave the island?",
    "How many steps does the lighthouse have?",
    "On which day is the market held?",
]


def ask(client: OpenAI, documents: list[str], question: str) -> dict[str, Any]:
    content: list[Any] = [{"type": "text", "text": text, "span": True} for text in documents]
    content.append({"type": "text", "text": f"Answer in one sentence. {question}"})
    return client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": content}],
        max_tokens=32,
        temperature=0,
    ).model_dump()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 text (default: data/island/)")
    parser.add_argument("--ask", action="append", metavar="QUESTION", help="may be repeated")
    args = parser.parse_args()
    files = args.files or sorted((DATA / "island").glob("*.txt"))
    # Parts are joined with nothing between them, so each document brings its own blank line.
    documents = [file.read_text("utf-8-sig").strip() + "\n\n" for file in files]

    client = OpenAI(base_url=f"{URL}/v1", api_key=API_KEY)
    for question in args.ask or QUESTIONS:
        random.shuffle(documents)
        show(question, ask, client, documents, question)


if __name__ == "__main__":
    main()
