import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.kernels import library
from support.dense_attention import random_case
from support.kernels import use_path

load = library._load.__wrapped__


@pytest.fixture
def cache(tmp_path, monkeypatch):
    use_path("native", monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "affix"


@pytest.mark.slow
def test_replicas_that_start_together_leave_one_library(cache, monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: load("", "-O0"), range(2)))
    assert [path.suffix for path in cache.iterdir()] == [".so"]
    monkeypatch.setenv("PATH", "")
    assert load("", "-O0"), "a cached build needs no compiler"


@pytest.mark.slow
def test_an_unusable_cache_is_bypassed(cache):
    cache.write_text("a file where the folder should be")
    assert load("", "-O0")


@pytest.mark.parametrize(
    ("compiler", "reason"), [("", "no C compiler"), ("/bin/false", "failed"), ("absent", "absent")]
)
def test_without_a_working_compiler_torch_does_the_work(
    cache, monkeypatch, caplog, compiler, reason
):
    monkeypatch.setattr(library, "_load", load)
    monkeypatch.setattr(logging.getLogger("affix"), "propagate", True)
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setenv("CC", compiler)
    random_case(0).check(CpuAttention())
    assert reason in caplog.text
