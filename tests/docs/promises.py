"""Adds to `promised.json` the names that a manual shows and the installed Affix has."""

import json
import sys
from pathlib import Path

from docs import interface, manual

FILE = Path(__file__).with_name("promised.json")


def read():
    return {group: set(names.split()) for group, names in json.loads(FILE.read_bytes()).items()}


def shown(pages, offered):
    """A name counts as a command's, route's or package's where one page shows both."""
    found = {}
    for page in pages:
        names = page.names() - {"--help", "self"}
        for group, own in offered.items():
            owner = group.partition(":")[0]
            if (owner[owner.find("/") :] if "/" in owner else owner) in page.text:
                found.setdefault(group, set()).update(own & names)
    return found


def main(root=manual.ROOT):
    with interface.causal_server() as server:
        promised, offered = read(), interface.offered(server)
    for group, names in shown(manual.pages(Path(root)), offered).items():
        promised.setdefault(group, set()).update(names)
    lines = {group: " ".join(sorted(promised[group])) for group in sorted(promised)}
    FILE.write_text(json.dumps(lines, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
