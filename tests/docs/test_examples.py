"""Each page's examples run, in order, as a reader would run them in a clone."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import ModuleType

import pytest

import affix.engine
from affix.cluster.cli import main
from docs import interface, manual
from support.local_server import MODEL_NAME, local_server
from support.programs import find_program
from support.tiny_models import tiny_model

_SERVER = re.compile(r"(?:http://)?(?:localhost|127\.0\.0\.1):8000")
_MODEL = re.compile(r'((?:model|MODEL|"model") ?[=:] ?"(?:hosted_vllm/|openai/)?)[^"]+')
_AFFIX = r"\s*(?:\S*bin/)?affix "
_HARMLESS = re.compile(rf"{_AFFIX}|\s*(\w+=\$\()?(curl|jq|echo) ")
_CALLS_THE_SERVER = re.compile(rf"(?!{_AFFIX})|{_AFFIX}(collection|status|schema (?!check))")
_SLOW_TO_IMPORT = re.compile(r"(?m)^(import|from) (agents|litellm|langchain|llama_index)")
_PRELUDE = f"""set -eo pipefail
affix() {{ "{sys.executable}" -m affix.cluster "$@"; }}
curl() {{ command curl --silent --show-error --fail-with-body "$@"; }}
"""
_NO_TELEMETRY = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def script(block):
    """A block's calls to the server, unless it also needs other programs, such as kubectl."""
    commands = list(block.commands())
    if not all(map(_HARMLESS.match, commands)):
        return ""
    return "".join(
        re.sub(_AFFIX, "affix ", c, count=1) for c in commands if _CALLS_THE_SERVER.match(c)
    )


def is_example(block):
    return block.runs and (block.language == "python" or bool(script(block)))


def with_examples():
    for page in manual.pages():
        if code := "".join(block.text for block in page.blocks if is_example(block)):
            marks = [pytest.mark.slow] if _SLOW_TO_IMPORT.search(code) else []
            yield pytest.param(page, marks=marks, id=repr(page))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Gives a folder to work in, a tiny model to each `Engine`, and Python no host but loopback."""
    engine_class, look_up = affix.engine.Engine, socket.getaddrinfo

    def tiny_engine(model=None, **options):
        small = {"device": "cpu", "dtype": "float32", "device_cache": 1 << 25}
        return engine_class(interface.causal_model(), **options | small)

    def loopback_only(host, *more, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"an example calls {host}"
        return look_up(host, *more, **options)

    for folder in ("examples", "docs"):
        shutil.copytree(manual.ROOT / folder, tmp_path / folder)
    shutil.copy(manual.ROOT / "README.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(affix.engine, "Engine", tiny_engine)
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name, value in _NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.mark.parametrize("page", list(with_examples()))
def test_the_examples_run(page, server, clone, monkeypatch):
    names, url = {"__name__": "__main__"}, server.url
    with ExitStack() as stack:
        stack.callback(interface.forget_declarations, server)
        for block in page.blocks:
            if re.search(r"(?i)affix serve \S*(bert|llada|dream)", block.text):
                url = stack.enter_context(local_server(tiny_model("modernbert"))).url
            elif "affix serve" in block.text:
                url = server.url
            monkeypatch.setenv("AFFIX_URL", url)
            if block.file:
                (clone / block.file).write_text(block.text)
            if not is_example(block):
                continue
            code = block.text if block.language == "python" else script(block)
            code = _MODEL.sub(rf"\g<1>{MODEL_NAME}", _SERVER.sub(url, code))
            others = set(re.findall(r"https?://[\w.:-]+|localhost:\d+", code)) - {url}
            assert not others, f"line {block.line} calls another server: mark it as not run"
            if block.language == "python":
                exec(compile("\n" * block.line + code, page.path, "exec"), names)
            else:
                run_in_bash(code, block.line)


def run_in_bash(code, line):
    for program in {"curl", "jq"}.intersection(re.findall(r"\w+", code)):
        find_program(program)
    environment = {name: value for name, value in os.environ.items() if name != "AFFIX_API_KEY"}
    done = subprocess.run(
        ["bash", "-c", _PRELUDE + code], env=environment, capture_output=True, errors="replace"
    )
    assert done.returncode == 0, f"line {line}: {done.stdout}{done.stderr}"


def simulations(page):
    """Those of generated workloads, whose names aren't files'."""
    for arguments, whole in page.invocations():
        if whole and arguments[0] == "simulate" and re.fullmatch(r"[a-z]+(:.*)?", arguments[1]):
            yield arguments


@pytest.mark.parametrize("page", [p for p in manual.pages() if any(simulations(p))], ids=repr)
def test_the_simulations_run_with_the_pages_own_policies(page, clone, monkeypatch):
    module = ModuleType("my_module")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in page.blocks:
        if block.language == "python" and re.search("(?m)^class ", block.text):
            exec(block.text, vars(module))
    for arguments in simulations(page):
        assert main([*arguments, "--requests", "20", "--ray", "never"]) == 0, arguments


def test_the_front_page_has_examples_to_run():
    assert {"python", "sh"} <= {b.language for b in manual.pages()[0].blocks if is_example(b)}
