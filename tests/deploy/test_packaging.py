"""Affix installed as its users install it, and run away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from support.programs import ROOT, find_program
from support.tiny_models import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository of the work tree as it is now, without what git ignores."""
    git, folder = find_program("git"), tmp_path_factory.mktemp("repository")
    listing = run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ["user.name=test", "user.email=test@example.com", "commit.gpgsign=false"]
    run(git, "init", "--quiet", cwd=folder)
    run(git, "add", ".", cwd=folder)
    run(git, *(word for each in settings for word in ("-c", each)), "commit", "-mAll", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_every_file_of_the_packages(wheel, repository):
    project = tomllib.loads((repository / "pyproject.toml").read_text())
    folders = project["tool"]["setuptools"]["package-dir"].values()
    expected = {
        f"affix/{name}" for name in run("git", "ls-files", *folders, cwd=repository).split()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(source, wheel, repository, tmp_path):
    prefix = tmp_path / "venv"
    venv.create(prefix)
    python = prefix / "bin/python"
    target = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        target,
        cwd=tmp_path,
    )
    # Lends our dependencies. Their .pth files aren't followed, so the editable Affix stays out.
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = run(python, "-c", "import affix.engine; print(affix.engine.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    # A byte is a token to this model, so the demo's handbook needs a long context.
    model = tiny_model("llama", max_position_embeddings=16384)
    output = run(prefix / "bin/affix", "demo", model, "--device", "cpu", cwd=tmp_path)
    assert "with reuse" in output
    assert "times sooner" in output
