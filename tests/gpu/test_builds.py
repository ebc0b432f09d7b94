"""What the compiler makes of the kernels for A100 and H100, with the tiles that would be chosen."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# The least that any chip of the generation gives a program.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def built_for(capability, *cases):
    result = subprocess.run(
        [sys.executable, "-m", "support.triton_builds", str(capability), *cases],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [{"capability": capability, **json.loads(line)} for line in result.stdout.splitlines()]


@pytest.fixture(scope="module", params=[80, 90])
def builds(request):
    return built_for(request.param)


def attention(builds):
    return [build for build in builds if build["kernel"].startswith("attend_")]


def test_every_tile_size_and_kernel_is_built(builds):
    assert {build["lanes"] for build in attention(builds)} == {16, 32, 64, 128}
    kernels = {"attend_tiles", "attend_cascades", "merge_parts", "sweep_block", "total_masses"}
    kernels |= {"store_heads", "multiply_blocks", "widen_blocks", "multiply_grouped"}
    kernels |= {"add_rms_norm", "gate_rows", "store_int4"}
    assert {build["kernel"] for build in builds} == kernels


def test_only_wide_tiles_spill_and_only_a_few_registers(builds):
    for build in builds:
        # An A100's widest tile has no register left for a calibration.
        most = 224 if (build["case"], build["capability"]) == ("calibrated-prefill", 80) else 96
        assert build["spilled_bytes"] <= (most if (build["lanes"] or 0) >= 64 else 0), build


def test_shared_memory_fits(builds):
    assert all(build["shared_bytes"] <= SHARED_BYTES[build["capability"]] for build in builds)


def test_half_precision_uses_tensor_cores_and_float32_does_not(builds):
    for build in attention(builds):
        warp_groups = build["capability"] == 90 and build["lanes"] >= 64
        expected = ["wgmma.mma_async" if warp_groups else "mma.sync"]
        assert build["tensor_cores"] == ([] if "float32" in build["case"] else expected), build


def test_integer_weights_and_experts_are_multiplied_on_tensor_cores(builds):
    assert all(build["tensor_cores"] for build in builds if (build["rows"] or 0) > 1)


def test_keys_load_asynchronously(builds):
    assert all(build["async_copies"] for build in attention(builds) if "int" not in build["case"])


def test_the_recurrent_kernels_build_and_fit():
    builds = built_for(80, "scans")
    assert {build["kernel"] for build in builds} == {"convolve_scans", "scan_heads"}
    assert all(build["shared_bytes"] <= SHARED_BYTES[80] for build in builds)
