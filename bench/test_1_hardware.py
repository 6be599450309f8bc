"""Each device's peak FLOP/s and memory bandwidth, the basis of the other rows' utilization."""

import pytest

from hardware import get_default_dtype, measure_matmul_gflops, measure_read_bandwidth
from harness import record_result


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_matmul(device, precision):
    dtype = get_default_dtype(device) if precision == "mixed" else "float32"
    if precision == "mixed" and dtype == "float32":
        pytest.skip("this device has no faster precision")
    gflops = measure_matmul_gflops(device, dtype)
    record_result("Hardware", f"matrix products, {precision}", "GFLOP/s", [gflops], device=device)


def test_memory_bandwidth(device):
    bandwidth = measure_read_bandwidth(device)
    record_result("Hardware", "memory reads", "GB/s", [bandwidth], device=device)
