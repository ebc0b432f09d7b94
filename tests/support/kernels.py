"""Switches between the CPU's torch path and its native kernels at each vector width."""

import os
import shutil
from contextlib import contextmanager

import torch

from affix.engine.kernels.library import native_library
from support.programs import lacking

# The compiler splits a vector wider than the processor's, and pairs are emulated where there is no
# instruction for them, as is VNNI, so every path runs on every machine.
FLAGS = {
    "4 lanes": "-O1 -DLANES=4 -DPAIRED=0",
    "16 lanes, paired": "-O1 -DLANES=16 -DPAIRED=1 -DDOT=2",
}
PATHS = ["torch", "native", *FLAGS]


def use_path(path, monkeypatch):
    """Returns the kernels that new models and back ends will now use, if any."""
    monkeypatch.setenv("AFFIX_NATIVE", "0" if path == "torch" else "1")
    if path in FLAGS:
        flags = os.environ.get("AFFIX_NATIVE_FLAGS", "")
        monkeypatch.setenv("AFFIX_NATIVE_FLAGS", f"{flags} {FLAGS[path]}")
    if path != "torch" and not shutil.which(os.environ.get("CC", "cc")):
        lacking("no C compiler")
    library = native_library()
    assert (library is None) == (path == "torch")
    return library


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
