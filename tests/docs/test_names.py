"""Whatever a page names exists."""

import ast
import re
from functools import cache
from urllib.parse import unquote

import pytest

from affix.cluster.launch.settings import Settings
from docs import interface, manual
from docs.interface import flags, parsers

pytestmark = pytest.mark.parametrize("page", manual.pages(), ids=repr)

PACKAGES = ("actors", "bench", "cluster", "engine", "kvstore", "pml", "policies", "utils")
FOREIGN = {
    "Docker": "--build-arg",
    "Hugging Face": r"HF_\w+ do_sample",
    "kubectl": "--from-literal",
    "libCacheSim": "--ignore-obj-size",
    "LiteLLM": "api_base hosted_vllm",
    "llama.cpp": "--cache-reuse --jinja --swa-full DGGML_NATIVE q8_0",
    "OpenTelemetry": r"OTEL_\w+",
    "peft": "modules_to_save rank_pattern use_dora",
    "Ray": r"RAY_\w+ --num-gpus io_rayservices",
    "Redis": r"--appendonly --appendfsync --maxmemory-policy ssl_\w+ sentinel_\w+",
    "Triton": r"TRITON_\w+",
    "vLLM": "--enable-auto-tool-choice --enable-prefix-caching --gpu-memory-utilization "
    "--enable-lora --max-lora-rank --kv-cache-dtype --tool-call-parser structural_tag",
    "the reader": r"my_\w+ My\w+ STATE_DIR",
}


def ours(names):
    foreign = " ".join(FOREIGN.values()).replace(" ", "|")
    return sorted(name for name in names if not re.fullmatch(foreign, name))


@cache
def words_of_the_source():
    places = (*PACKAGES, "k8s", ".ci", "tests/support", "tests/bench")
    files = [file for place in places for file in (manual.ROOT / place).rglob("*")]
    files += [manual.ROOT / name for name in ("Dockerfile", "Makefile", "tests/conftest.py")]
    texts = (f.read_text(errors="ignore") for f in files if f.is_file() and f.suffix != ".pyc")
    return {word for text in texts for word in re.findall(r"\w+", text)}


def test_commands_parse(page):
    for arguments, whole in page.invocations():
        words = ["affix", *arguments]
        length = max(n for n in (1, 2, 3) if " ".join(words[:n]) in parsers())
        command, rest = " ".join(words[:length]), words[length:]
        if any(other.startswith(f"{command} ") for other in parsers()):
            assert not rest or not rest[0][0].islower(), f"{command} has no command {rest[0]}"
        given = {found[1] for word in rest if (found := re.match(r"\[?(--[\w-]+)", word))}
        assert given - flags(command) == set(), command
        has_placeholder = any(re.fullmatch(r"[A-Z_]+|\$.*|\[.*|\.\.\.|…", word) for word in rest)
        if whole and not has_placeholder and "--help" not in rest:
            parsed = parsers()[command].parse_args(rest)
            if command == "affix serve" and not parsed.config:
                Settings.load(vars(parsed), variables=False)


def test_flags_are_some_commands(page):
    shown = {f for code in page.codes if code[0] == "-" for f in re.findall(r"--[\w-]+", code)}
    assert ours(shown.difference(*map(flags, parsers()))) == []


def test_routes_are_served(page, offered):
    served = [group.partition(":")[0].split() for group in offered if group.endswith(": request")]
    patterns = [(method, re.sub("{.*?}", "[^/]+", path)) for method, path in served]
    for method, path in page.routes():
        methods = {own for own, pattern in patterns if re.fullmatch(pattern, path)}
        assert (method in methods if method else methods) or not ours([path]), f"{method} {path}"


def test_fields_variables_and_other_names_exist(page, offered):
    """Names that are more than one word, since single ones can't be told from sample text."""
    code = [code for code in page.codes if not re.search(r"\.(py|json|jsonl|csv|txt|gguf)\b", code)]
    code += re.findall(r'"(\w+)":', "".join(b.text for b in page.blocks if b.language == "json"))
    shown = set(re.findall(r"\b(?:[A-Za-z0-9]+(?:_\w+)+|(?:[A-Z][a-z]+){2,})\b", " ".join(code)))
    shown |= set(re.findall(r"\bAFFIX_\w+", page.text))
    known = words_of_the_source().union(*offered.values())
    known |= {f"AFFIX_{name.upper()}" for name in Settings.model_fields}
    assert ours(shown - known) == []


def test_python_names_import(page):
    names = re.findall(rf"\baffix\.(?:{'|'.join(PACKAGES)})\b(?:[.:]\w+)*", page.text)
    for block in page.blocks:
        for node in ast.walk(ast.parse(block.text)) if block.language == "python" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("affix"):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
    assert [name for name in names if not interface.exists(name)] == []


def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        file, _, anchor = unquote(link).partition("#")
        path = page.path.parent / (file or page.path.name)
        return path.exists() and (not anchor or anchor in manual.Page(path).anchors)

    assert [link for link in page.links if ":" not in link and not leads_somewhere(link)] == []
