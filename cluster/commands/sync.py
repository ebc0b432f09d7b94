"""`affix collection sync`: makes a server's collection equal to a folder or a file of chunks.

The server's list of ids says what is left to send, so running it again resumes it.
"""

import argparse
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import filterfalse
from typing import Any

from tqdm import tqdm

from affix.cluster.commands import remote
from affix.cluster.commands.corpus import Corpus, CorpusText
from affix.engine.text.matching import MIN_CHARACTERS
from affix.utils.records import read_text
from affix.utils.sizes import format_size
from affix.utils.tables import escaped

Json = dict[str, Any]

_BATCH_DOCUMENTS = 2000
_BATCH_CHARACTERS = 1 << 20
_PAGE = 10_000
_PATIENCE_SECONDS = 600
_POLL_SECONDS = 1.0


class RemoteCollection:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._path = remote.path_to("collection", args.name)

    def call(self, method: str, timeout: float | None = _PATIENCE_SECONDS, **body: Any) -> Json:
        return dict(remote.call(self._args, method, self._path, timeout, json=body or None))

    def documents(self, resident: bool = True) -> Iterator[Json]:
        params: Json = {"limit": _PAGE, "resident": resident}
        while True:
            path = f"{self._path}/documents"
            page = remote.call(self._args, "GET", path, _PATIENCE_SECONDS, params=params)
            yield from page["data"]
            if not page["has_more"]:
                return
            params["after"] = page["next"]


def sync(args: argparse.Namespace) -> int:
    """Returns 1 if something that should be a document isn't one."""
    collection, settings = RemoteCollection(args), _settings(args)
    # All of it is read first, so that a bad line changes nothing.
    corpus = Corpus(
        args.source, args.text_field, args.name_field, args.encoding, _warn, images=True
    )
    entries = list(tqdm(corpus.read(), "Reading", unit=" documents", leave=False, disable=None))
    if not entries:
        raise ValueError(f"{args.source} holds no documents; `affix collection rm` deletes all")
    held = _held_ids(collection)
    changed = [each for each in entries if held.get(each.name) != each.id]
    refused = _send(collection, changed, corpus)
    gone = sorted(filterfalse(corpus.may_hold, held.keys() - {each.name for each in entries}))
    for start in range(0, len(gone), _BATCH_DOCUMENTS):
        collection.call("PATCH", remove=gone[start : start + _BATCH_DOCUMENTS], warm=False)

    summary = collection.call("PATCH", **settings, warm=False)
    print(
        f"{escaped(args.name)}: {len(changed) - refused:,} sent, {len(gone):,} removed, "
        f"{len(entries) - len(changed):,} unchanged. It holds {summary['documents']:,}, with "
        f"{summary['tokens']:,} tokens, whose KV takes {format_size(summary['kv_bytes'])}.",
        flush=True,
    )
    _warn(*summary["warnings"])
    short = sum(len(each.text) < MIN_CHARACTERS for each in entries)
    if not summary["match"]:
        _warn("It is used only where a prompt names it. Add --match to find it in plain prompts.")
    elif short:
        _warn(f"{short:,} documents have under {MIN_CHARACTERS} characters, and won't match.")
    if args.warm:
        warmed = _warm(collection, summary["documents"])
        print(f"{warmed['resident']['any']:,} of {warmed['documents']:,} documents are warm.")
        _warn(*[each for each in warmed["warnings"] if each not in summary["warnings"]])
    elif args.warm is None:
        collection.call("PATCH", warm="background")
        print("It is warmed in idle time. `affix collection list` shows how far.")
    return 1 if corpus.skipped else 0


def _settings(args: argparse.Namespace) -> Json:
    names = ("match", "pin", "ttl", "anchor_ratio", "anchor_depth", "cache_salt")
    settings = {name: value for name in names if (value := getattr(args, name)) is not None}
    return settings | ({"lead_in": read_text(args.lead_in)} if args.lead_in else {})


def _held_ids(collection: RemoteCollection) -> dict[str, str]:
    """Makes the collection, if there is none."""
    try:
        return {each["name"]: each["id"] for each in collection.documents(resident=False)}
    except remote.RefusalError as refusal:
        if refusal.error.get("code") != "not_found":
            raise
    collection.call("PUT", documents=[], warm=False)
    return {}


def _send(collection: RemoteCollection, entries: Sequence[CorpusText], corpus: Corpus) -> int:
    """Returns how many the server refused."""
    refused, pending = 0, list(_batches(entries))[::-1]
    with tqdm(desc="Sending", total=len(entries), unit=" documents", disable=not entries) as bar:
        while pending:
            batch = pending.pop()
            try:
                collection.call("PATCH", documents=[each.fields for each in batch], warm=False)
                bar.update(len(batch))
            except remote.RefusalError as refusal:
                reasons = refusal.error.get("documents")
                too_large = refusal.error.get("code") == "body_too_large"
                is_invalid = str(refusal.error.get("param")).startswith("documents[")
                if too_large or (is_invalid and not reasons):
                    if len(batch) > 1:
                        pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
                        continue
                    size, other = "is larger than the server takes", f"was refused ({refusal})"
                    reasons = {batch[0].name: size if too_large else other}
                if not reasons:
                    raise
                for name, text, _ in batch:
                    if name in reasons:
                        corpus.skip(name, f"it {reasons[name]}", text)
                pending.append([each for each in batch if each.name not in reasons])
                refused += len(reasons)
                bar.update(len(reasons))
    return refused


def _batches(entries: Sequence[CorpusText]) -> Iterator[Sequence[CorpusText]]:
    start = characters = 0
    for end, entry in enumerate(entries, 1):
        characters += len(entry.text)
        full = characters >= _BATCH_CHARACTERS or end - start == _BATCH_DOCUMENTS
        if full or end == len(entries):
            yield entries[start:end]
            start, characters = end, 0


def _warm(collection: RemoteCollection, documents: int) -> Json:
    """The server goes on if this is interrupted."""
    answer: Future[Json] = Future()

    def wait() -> None:
        try:
            answer.set_result(collection.call("PATCH", timeout=None, warm=True))
        except (ValueError, OSError) as error:
            answer.set_exception(error)

    # A daemon, so that Ctrl-C needn't wait for the answer.
    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    with tqdm(desc="Warming", total=documents, unit=" documents") as bar:
        while waiter.is_alive():
            waiter.join(_POLL_SECONDS)
            bar.update(collection.call("GET")["resident"]["any"] - bar.n)
    return answer.result()


def _warn(*lines: str) -> None:
    for line in lines:
        tqdm.write(escaped(line), file=sys.stderr)
