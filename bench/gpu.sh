#!/bin/sh
# Run the CUDA tests and then the GPU benchmarks. The arguments go to the benchmarks, as in
#   bench/gpu.sh --nanogpt=../nanoGPT --gpt-fast=../gpt-fast -k "not resume"
# SKIP_TESTS=1 omits the tests. Each result is saved in bench-results/ as soon as it is measured.
root=$(dirname "$0")/..
status=0
if [ -z "$SKIP_TESTS" ]; then
    python -m pytest "$root/tests/test_cuda.py" -q --tb=short -n 6 || status=$?
fi
python -m pytest "$root/bench/test_7_gpu.py" --benchmark --peers -v --tb=short --durations=0 \
    --durations-min=5 "$@" || status=$?
exit $status
