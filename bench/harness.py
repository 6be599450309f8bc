"""Time workloads and commands, and collect the results."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, pstdev
from threading import Timer

from hardware import compute_utilization, describe_system
from helpers import ROOT
from report import get_speedup

WORKER_COMMAND = [sys.executable, str(Path(__file__).with_name("worker.py"))]
RESULTS_PATH = ROOT / "bench-results" / time.strftime("%Y%m%d-%H%M%S.json")
MAX_SLOWDOWN = 2.5  # a peer's variant is stopped at this multiple of the best variant's duration

results = {}  # by (task, case, implementation, device)
process_seconds = {}  # the duration of each result's worker process, by the same key


def save_results():
    RESULTS_PATH.parent.mkdir(exist_ok=True)
    content = {"machine": describe_system(), "results": list(results.values())}
    RESULTS_PATH.write_text(json.dumps(content, indent=1))


def record_result(task, case, unit, values, implementation="pocketlm", device="cpu", **notes):
    """Add and return a row. Of the variants of one implementation, only the best is kept."""
    row = dict(task=task, case=case, who=implementation, device=device, unit=unit)
    row |= dict(value=mean(values), spread=pstdev(values) / mean(values), **notes)
    key = task, case, implementation, device
    if key not in results or get_speedup(row, results[key]) > 1:
        results[key] = row
    save_results()
    return row


class Worker:
    """A subprocess that runs worker.py. It is killed after `timeout` seconds, if given."""

    def __init__(self, workload, arguments, timeout=None):
        command = [*WORKER_COMMAND, workload, json.dumps(arguments, default=str)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.report, self.timer = None, Timer(timeout, self.process.kill)
        self.timer.start()

    def run_round(self):
        if self.report:
            print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            if self.timer.finished.wait(1):
                raise TimeoutError
            raise RuntimeError(f"the worker exited with {self.process.wait()}; see its stderr")
        self.report = json.loads(line)

    def close(self):
        self.timer.cancel()
        self.process.kill()
        self.process.wait()


def measure_workload(
    benchmark,
    task,
    case,
    unit,
    workload,
    implementation="pocketlm",
    *,
    rounds=5,
    warmup_rounds=2,
    variant=None,
    **arguments,
):
    """Time the rounds of `workload(end_round, **arguments)`. The warmup includes compilation."""
    device, benchmark.group = arguments.get("device", "cpu"), task
    key = task, case, implementation, device
    timeout = MAX_SLOWDOWN * process_seconds[key] if key in process_seconds else None
    notes = {"variant": variant}
    start_time, worker = time.perf_counter(), Worker(workload, arguments, timeout)
    try:
        for _ in range(warmup_rounds):
            worker.run_round()
            notes["warm_up_s"] = time.perf_counter() - start_time
            notes.setdefault("first_round_s", notes["warm_up_s"])
        benchmark.pedantic(worker.run_round, rounds=rounds)
    except TimeoutError:
        results[key].setdefault("timed_out", []).append(variant)
        return None
    finally:
        worker.close()
    duration, durations = time.perf_counter() - start_time, benchmark.stats.stats.data

    notes |= worker.report
    items_per_second = notes.pop("item_count") / mean(durations)
    if cost := notes.pop("cost", None):
        notes["share"] = compute_utilization(device, items_per_second, **cost)
    # The mean of `rates` is items_per_second, and their relative spread is that of the durations.
    rates = [items_per_second * seconds / mean(durations) for seconds in durations]
    values = durations if unit == "s" else rates
    row = record_result(task, case, unit, values, implementation, device, **notes)
    if results[key] is row:
        process_seconds[key] = duration
    return row


def measure_command(
    benchmark,
    task,
    case,
    script,
    *flags,
    implementation="pocketlm",
    device="cpu",
    rounds=1,
    variant=None,
    cwd=None,
):
    """Time a whole process, from start to exit. Return its row and its standard output."""
    benchmark.group = task
    command = [*WORKER_COMMAND, str(ROOT / script), *map(str, flags)]
    if implementation == "pocketlm":
        command += ["--device", device]
    options = dict(capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL, cwd=cwd)
    result = benchmark.pedantic(subprocess.run, [command], options, rounds=rounds)
    assert result.returncode == 0, result.stderr
    peak_mb = result.stderr.rpartition("peak_mb=")[2].split()[0]
    notes = dict(peak_mb=None if peak_mb == "None" else float(peak_mb), variant=variant)
    durations = benchmark.stats.stats.data
    return record_result(task, case, "s", durations, implementation, device, **notes), result.stdout
