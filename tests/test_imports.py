"""Which package may import which, and what each can do without."""

import ast
import subprocess
import sys
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from itertools import takewhile
from operator import eq
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "utils": set(),
    "pml": {"utils"},
    "policies": {"utils"},
    "kvstore": {"utils", "policies"},
    "engine": {"utils", "policies", "pml", "kvstore"},
    "actors": {"utils", "policies", "pml", "kvstore", "engine"},
    "cluster": {"utils", "policies", "pml", "kvstore", "engine", "actors"},
}
# Imported only where they are used, or done without.
PLUMBING = ["cachetools", "chardet"]
SERVING = ["ray", "fastapi", "starlette", "pydantic", "redis"]


def modules_of(package):
    paths = (path.relative_to(ROOT).with_suffix("") for path in (ROOT / package).rglob("*.py"))
    names = (".".join(("affix", *path.parts)) for path in paths if path.name != "__main__")
    return [name.removesuffix(".__init__") for name in names]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1:] for name in names if name.startswith("affix."))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_packages_import_only_those_below_them(package):
    for path in (ROOT / package).rglob("*.py"):
        assert {name[0] for name in imported_names(path)} <= MAY_IMPORT[package] | {package}, path


def sources():
    return [path for package in (*MAY_IMPORT, "bench") for path in (ROOT / package).rglob("*.py")]


def test_no_folder_imports_a_folder_that_imports_it():
    """Of the folders that share a parent, whose own files may join them or serve them."""
    imports = defaultdict(set)
    for path in sources():
        folders = path.relative_to(ROOT).parts[:-1]
        for name in imported_names(path):
            depth = len([*takewhile(bool, map(eq, folders, name))])
            other = Path(*name[: depth + 1])
            if 0 < depth < len(folders) and (ROOT / other).is_dir():
                imports[Path(*folders[: depth + 1])].add(other)
    assert len(imports) > 10
    TopologicalSorter(imports).prepare()


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in sources())
    names = Counter(n.name for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("modules", "missing"),
    [
        (
            [
                *modules_of("utils"),
                *modules_of("pml"),
                *modules_of("policies"),
                "affix.engine.requests.cache_keys",
            ],
            [*SERVING, *PLUMBING, "rich", "torch", "transformers"],
        ),
        (
            [
                *modules_of("engine/requests"),
                *modules_of("engine/scheduling"),
                *modules_of("engine/decoding"),
            ],
            [*SERVING, "torch"],
        ),
        (
            [
                *modules_of("engine"),
                *modules_of("kvstore"),
                *(
                    f"affix.bench.{name}"
                    for name in ("cli", "latency.speed", "diffusion.cli", "gpu.cli")
                ),
            ],
            [*SERVING, *PLUMBING, "llguidance", "matplotlib", "psutil", "zlib_ng"],
        ),
    ],
    ids=["without torch", "the scheduler", "on a bare GPU image"],
)
def test_modules_import_where_others_are_missing(modules, missing):
    if sys.platform != "linux":
        modules = [name for name in modules if "triton" not in name and "graphs" not in name]
    script = (
        f"import importlib, sys; sys.modules.update(dict.fromkeys({missing!r}))\n"
        f"for name in {modules!r}: importlib.import_module(name)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
