"""The integer kernels, compiled for Arm and run by QEMU."""

import struct
import subprocess
from pathlib import Path

import pytest
import torch

from affix.engine.kernels.library import SOURCES
from affix.engine.models.formats.block_panels import Panels
from affix.engine.models.formats.packed import Arena
from support.blocks import KINDS, random_blocks
from support.programs import find_program

LANES, INPUTS, ROWS = 4, 96, 3


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "dot"), [("neoverse-n1", b"3"), ("cortex-a72", b"0")])
def test_products_are_exact_with_dot_product_instructions_and_without(tmp_path, processor, dot):
    compiler, qemu = map(find_program, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))
    source, program = Path(__file__).with_name("arm_products.c"), tmp_path / "products"
    flags = ["-O2", "-static", f"-mcpu={processor}", f"-I{SOURCES}"]
    subprocess.run([compiler, *flags, source, "-lm", "-o", program], check=True)

    subprocess.run([compiler, *flags, "-fsyntax-only", *SOURCES.glob("*.c")], check=True)

    # Whole numbers with 127 in each block, which rounding to 8 bits leaves as they are.
    x = torch.randint(-127, 128, (ROWS, INPUTS), generator=torch.Generator().manual_seed(0)).float()
    x[:, ::32] = 127
    given, expected = b"", []
    for kind in KINDS:
        blocks, weights = random_blocks(2 * LANES, INPUTS, *kind)
        given += struct.pack("<5q", blocks.bits, blocks.has_offsets, blocks.codebook, INPUTS, ROWS)
        given += Panels(blocks, False, LANES, Arena()).memory.numpy().tobytes()
        given += x.numpy().tobytes()
        expected.append(x.double() @ weights.T)
    ran = subprocess.run([qemu, "-cpu", processor, program], input=given, capture_output=True)
    assert (ran.returncode, ran.stderr) == (0, dot)
    products = torch.frombuffer(bytearray(ran.stdout), dtype=torch.float32)
    torch.testing.assert_close(products, torch.stack(expected).flatten().float(), atol=0.01, rtol=0)
