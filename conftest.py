"""`pytest` runs tests/, and `pytest --benchmark` runs bench/."""

import os

import pytest


def pytest_addoption(parser):
    group = parser.getgroup("pocketlm")
    group.addoption("--benchmark", action="store_true", help="run the benchmarks, not the tests")
    group.addoption("--large", action="store_true", help="benchmark 124M models and large corpora")
    group.addoption("--peers", action="store_true", help="benchmark transformers, PEFT and TRL too")
    group.addoption("--nanogpt", metavar="DIR", help="a nanoGPT checkout to benchmark against")
    group.addoption("--llama-bench", metavar="FILE", help="llama.cpp's llama-bench, as a peer")
    group.addoption("--gpt-fast", metavar="DIR", help="a gpt-fast checkout to benchmark against")
    group.addoption("--gpu-dry-run", action="store_true", help="run tiny GPU cases on the CPU")


def pytest_configure(config):
    config.option.benchmark_quiet = True  # bench/ prints a table of its own


def pytest_ignore_collect(collection_path, config):
    ignored_directory = "tests" if config.getoption("--benchmark") else "bench"
    return True if config.rootpath / ignored_directory in collection_path.parents else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has every oracle, so there a skipped test indicates a missing dependency."""
    report = yield
    if report.skipped and os.environ.get("POCKETLM_REQUIRE_ORACLES"):
        if "CUDA" not in report.longrepr[2] and "shared/data" not in report.longrepr[2]:
            report.outcome, report.longrepr = "failed", f"must not skip: {report.longrepr[2]}"
    return report
