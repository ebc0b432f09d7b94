"""`affix bench gpu`: checks the CUDA path, then times it. It needs no Ray, network or weights."""

import argparse
import importlib.util
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from affix.bench.common.random_models import SHAPES
from affix.utils.option_types import number
from affix.utils.tables import aligned

ReportRow = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", action="append", choices=SHAPES, help="may be repeated (default: all)")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--kernels-only", action="store_true", help="load no whole model, for a GPU under 24 GiB")
    add("--tiles", action="store_true", help="also time other tile sizes, which takes much longer")
    add("--toy", action="store_true", help="tiny shapes, which also run without a GPU")
    add("--minutes", type=number(0), default=7, help="start nothing after this many (default: 7)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def run(args: argparse.Namespace) -> int | None:
    device = _device(args.toy)
    # Imported only now, because Triton decides on import whether it interprets.
    from affix.bench.gpu import checks, engine, features, kernels, products
    from affix.bench.gpu.workload import GpuWorkload

    # The interpreter gets bfloat16 wrong.
    dtype = args.dtype if device.type == "cuda" else "float16"
    started = time.perf_counter()
    report = _GpuReport(device, dtype, args.json, started + 60 * args.minutes)
    with tempfile.TemporaryDirectory(prefix="affix-gpu-") as folder:
        workloads = [
            GpuWorkload.of_shape(shape, Path(folder), device, dtype, args.toy)
            for shape in dict.fromkeys(args.shape or SHAPES)
        ]
        report.table("checks", checks.check, workloads)
        if report.failed:
            print("\nA check failed, so nothing was timed.")
            return 1
        report.table("features", features.measure, workloads[:1])
        # One shape stands for all in some tables: the last causal one, if there is any.
        causal = [each for each in workloads if not each.spec.diffusion]
        report.table("kernel", kernels.against_flash, workloads)
        report.table("products", products.measure, (causal or workloads)[-1:])
        if not args.kernels_only:
            report.table("engine", engine.measure, workloads)
            report.table("decoding", engine.decode_steps, causal[-1:])
        report.table("tiles", kernels.by_tiling, workloads if args.tiles else ())
    print(f"\nDone in {time.perf_counter() - started:.0f} s.")
    return 1 if report.failed else None


def _device(toy: bool) -> torch.device:
    if importlib.util.find_spec("triton") is None:
        raise ValueError("this benchmark needs triton, which isn't installed")
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if not toy:
        raise ValueError("torch finds no CUDA device; --toy runs tiny shapes without one")
    os.environ["TRITON_INTERPRET"] = "1"
    return torch.device("cpu")


class _GpuReport:
    """Prints and saves each row as it comes, so that a run that dies keeps what it measured."""

    def __init__(
        self, device: torch.device, dtype: str, path: Path | None, deadline: float
    ) -> None:
        import triton

        name = "Triton's interpreter, so the times mean nothing"
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
        setup = {"device": name, "dtype": dtype}
        setup |= {"torch": torch.__version__, "triton": triton.__version__}
        print("; ".join(f"{key}: {value}" for key, value in setup.items()))
        self._results: dict[str, Any] = {"format": "affix-bench-gpu", "version": 1, **setup}
        self._path, self._deadline, self.failed = path, deadline, False
        self._save()

    def table(
        self, name: str, measure: Callable[[Any], Iterable[ReportRow]], workloads: Sequence[Any]
    ) -> None:
        for each in workloads:
            if time.perf_counter() > self._deadline and name != "checks":
                print(f"\nOut of --minutes, so {name} is left out for {each.name}.")
                continue
            for row in ({"shape": each.name} | row for row in measure(each)):
                if name not in self._results:
                    print(f"\n{name.capitalize()}\n{_line([key.replace('_', ' ') for key in row])}")
                print(_line([_cell(value) for value in row.values()]), flush=True)
                self._results.setdefault(name, []).append(row)
                self.failed |= not row.get("passed", True)
                self._save()

    def _save(self) -> None:
        if self._path:
            self._path.write_text(json.dumps(self._results, indent=2) + "\n")


def _line(cells: Sequence[str]) -> str:
    widths = [16, 36, *[11] * (len(cells) - 2)]
    return "  " + aligned([cells], labels=2, widths=widths)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)
