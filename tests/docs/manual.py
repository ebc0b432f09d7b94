"""Reads what the manual's pages show."""

import itertools
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
SHELLS = ("sh", "bash", "console", "")
_METHOD = "GET|PUT|POST|PATCH|DELETE"


class Block(NamedTuple):
    line: int
    language: str
    text: str
    file: str | None
    runs: bool

    def commands(self):
        """A shell block's commands, each with the lines that continue it."""
        text, pending = self.text.replace("\\\n", " "), ""
        for line in text.splitlines() if self.language in SHELLS else ():
            if self.language in ("console", "") and not re.match(r"\$ |affix ", pending + line):
                continue
            pending += line.removeprefix("$ ") + "\n"
            try:
                words = shlex.split(pending, comments=True)
            except ValueError:  # A quotation goes on.
                continue
            if words:
                yield pending
            pending = ""


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text(encoding="utf-8")
        self.blocks, self.codes, self.links, self.anchors = [], [], [], set()
        tokens = MarkdownIt().enable("table").parse(self.text)
        for before, token in itertools.pairwise([tokens[-1], *tokens]):
            if token.type == "fence":
                language = token.info.partition(" ")[0]
                title = re.search('title="(.+?)"', token.info)
                runs = "<!-- not run" not in before.content
                line = token.map[0] + 1
                self.blocks.append(Block(line, language, token.content, title and title[1], runs))
            for child in token.children or ():
                if child.type == "code_inline":
                    self.codes.append(child.content)
                if target := child.attrGet("href") or child.attrGet("src"):
                    self.links.append(target)
            if before.type == "heading_open":
                heading = "".join(child.content for child in token.children)
                self.anchors.add(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))

    def __repr__(self):
        return f"{self.path.parent.name}/{self.path.name}".removeprefix(f"{ROOT.name}/")

    def names(self):
        """Every word and flag that is set as code."""
        code = " ".join([*self.codes, *(block.text for block in self.blocks)])
        return {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}

    def invocations(self):
        """The arguments of each `affix` command, and whether they are given in full."""
        whole = [command for block in self.blocks for command in block.commands()]
        for text in (*whole, *self.codes):
            if found := re.match(r"\s*(?:\w+=\S+ +)*(?:\S*bin/)?affix +([a-z-].*)", text, re.S):
                words = shlex.split(found[1], comments=True)
                own = itertools.takewhile(lambda word: word not in ("|", "&", "&&", ">"), words)
                yield list(own), text in whole

    def routes(self):
        """Each method, if it has one, and path. "`PUT`, `GET /a`" gives the path both."""
        route = rf"((?:`(?:{_METHOD})`, )*`(?:{_METHOD})) (/[^`? ]*)"
        for methods, path in re.findall(route, self.text):
            yield from ((method, path) for method in re.findall(_METHOD, methods))
        for path in re.findall(r"(?:`|:8000)(/v1/[^`?\s'\"]+)", self.text):
            yield None, path


def pages(root=ROOT):
    paths = [root / "README.md", *sorted(root.glob("docs/*.md")), root / "examples/README.md"]
    return [Page(path) for path in (*paths, *root.glob("k8s/README.md"))]
