#!/bin/sh
# The first stage, a few minutes, is the CUDA tests with a short run of each command: as it is, in
# 8 GB, and in 8 GB and float16. The second is the GPU benchmarks, which get the arguments, as in
#   bench/gpu.sh --nanogpt=../nanoGPT --gpt-fast=../gpt-fast -k "not resume"
# SKIP_TESTS=1 or SKIP_BENCHMARKS=1 omits a stage. Each result is saved in bench-results/ at once.
root=$(dirname "$0")/..
status=0
if [ -z "$SKIP_TESTS" ]; then
    # Several processes share the GPU, if it has the memory and pytest-xdist is installed.
    workers=$(python -c "import torch, xdist; print('-n', torch.cuda.mem_get_info()[0] // 12_000_000_000)" 2> /dev/null)
    OMP_NUM_THREADS=2 python -m pytest "$root/tests/test_cuda.py" -q --tb=short $workers || status=$?
fi
[ -z "$SKIP_BENCHMARKS" ] || exit $status
python -m pytest "$root/bench/test_7_gpu.py" --benchmark --peers -v --tb=short --durations=0 \
    --durations-min=5 "$@" || status=$?
exit $status
