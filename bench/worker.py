"""Run one measurement in its own process, so that its peak memory is separate.

A workload runs in rounds and calls `end_round` after each. That synchronizes the device, writes a
report, and blocks until the parent requests the next round, so the parent times one at a time.
"""

import atexit
import importlib
import json
import os
import runpy
import sys
from pathlib import Path


def get_peak_megabytes():
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e6
    if sys.platform == "linux":  # getrusage would include the parent's memory
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return None


def synchronize(device):
    if device != "cpu":
        getattr(sys.modules["torch"], device).synchronize()


def run_workload(name, arguments):
    report_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keeps the workload's output out of the reports

    def end_round(item_count, **notes):
        synchronize(arguments.get("device", "cpu"))
        report = {"item_count": item_count, "peak_mb": get_peak_megabytes()} | notes
        print(json.dumps(report), file=report_stream, flush=True)
        if not sys.stdin.readline():
            os._exit(0)

    module_name, function_name = name.split(".")
    getattr(importlib.import_module(module_name), function_name)(end_round, **arguments)


def run_script(path, arguments):
    atexit.register(lambda: print(f"\npeak_mb={get_peak_megabytes()}", file=sys.stderr))
    sys.argv, sys.path[0] = [path, *arguments], str(Path(path).parent)
    runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1].endswith(".py"):
        run_script(sys.argv[1], sys.argv[2:])
    else:
        sys.path.append(str(Path(__file__).parent.parent))
        run_workload(sys.argv[1], json.loads(sys.argv[2]))
