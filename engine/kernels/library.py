"""What this processor can do, and the C kernels, which are compiled for it once."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import torch

from affix.utils.file_cache import cache_folder

_PRODUCT_FEATURES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}


@cache
def features() -> Mapping[str, object]:
    """Instruction sets by name, and `cpu_name`."""
    return dict(torch.cpu.get_capabilities())


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether there are instructions for products in `dtype`, so that widening would be slower."""
    names = _PRODUCT_FEATURES.get(dtype)
    return names is None or any(features().get(name) for name in names)


def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether Intel's AMX multiplies in `dtype`."""
    names = _PRODUCT_FEATURES.get(dtype, ())
    return any(features().get(name) for name in names if name.startswith("amx"))


logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "native"
_FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC")
_INTEGER_PATHS = ("portable", "multiply-add", "VNNI", "SDOT")
_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        # Looked up through torch, so that these are the runtime and the threads that it uses.
        torch_library = ctypes.CDLL(torch._C.__file__)
        entries = [ctypes.cast(torch_library[name], ctypes.c_void_p) for name in _OPENMP]
        self._library.affix_use_openmp((ctypes.c_void_p * len(entries))(*entries))
        self.lanes: int = self._library.affix_lanes()
        self.paired = bool(self._library.affix_paired())
        """Whether bfloat16 is multiplied as it is, rather than widened: see native/pairs.h."""
        self.integers = _INTEGER_PATHS[self._library.affix_dot()]
        """The instructions that multiply integer weights: see native/dot.h."""

    def mixture_bytes(self, mixture: ctypes.Structure, rows: int) -> int:
        """The working memory that a mixture of experts needs."""
        measure = self._library.affix_mixture_bytes
        measure.restype = ctypes.c_int64
        return int(measure(ctypes.byref(mixture), ctypes.c_int64(rows)))

    def call(self, kernel: str, arguments: ctypes.Structure) -> None:
        """Runs on torch's threads, without the GIL."""
        if not getattr(self._library, kernel)(ctypes.byref(arguments), torch.get_num_threads()):
            raise MemoryError(f"no memory for the scratch of {kernel}")


def native_library() -> Library | None:
    """None where torch must do the work: AFFIX_NATIVE is 0, or the kernels can't be built."""
    if os.environ.get("AFFIX_NATIVE", "1").lower() in ("0", "false", "no", "off"):
        return None
    return _load(os.environ.get("CC", ""), os.environ.get("AFFIX_NATIVE_FLAGS", ""))


@cache
def _load(compiler: str, extra_flags: str) -> Library | None:
    try:
        flags = [*_FLAGS, _target(), *shlex.split(extra_flags)]
        name = f"kernels-{_fingerprint([compiler, *flags])}.so"
        try:
            return _cached(cache_folder() / name, compiler, flags)
        except OSError:  # The cache may be read-only or damaged, or forbid execution.
            with tempfile.TemporaryDirectory(prefix="affix-") as folder:
                return _cached(Path(folder) / name, compiler, flags)
    except (OSError, AttributeError, ValueError, subprocess.SubprocessError) as error:
        logger.warning("Running without the native CPU kernels, so more slowly: %s", error)
        return None


def _cached(path: Path, compiler: str, flags: Sequence[str]) -> Library:
    if not path.exists():
        command = shlex.split(compiler) or [_find_compiler()]
        path.parent.mkdir(parents=True, exist_ok=True)
        # Replicas that start together each build their own, and the rename is atomic.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder) / path.name
            command += [*flags, *map(str, sorted(SOURCES.glob("*.c"))), "-lm", "-o", str(built)]
            result = subprocess.run(command, capture_output=True, text=True, timeout=300)
            if result.returncode:
                raise ValueError(f"{command[0]} failed: {result.stderr.strip()[:500]}")
            with built.open("rb") as file:
                os.fsync(file.fileno())
            built.replace(path)
    return Library(path)


def _find_compiler() -> str:
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return path
    raise ValueError("no C compiler was found; install gcc or clang, or set CC")


def _target() -> str:
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return "-mcpu=native"
    if machine == "x86_64" and features().get("avx2") and features().get("fma3"):
        return "-march=native"
    raise ValueError("they need an x86-64 processor with AVX2 and FMA, or a 64-bit Arm")


def _fingerprint(settings: Sequence[str]) -> str:
    """Covers the processor too, since unlike machines may share a home folder or a volume."""
    instructions = sorted(name for name, present in features().items() if present is True)
    digest = hashlib.sha256(repr((settings, instructions, features().get("cpu_name"))).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
