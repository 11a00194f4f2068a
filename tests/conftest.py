from collections import Counter, defaultdict

import pytest
import rule_coverage
from support.sweeps import Sweep


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run every case of each sweep")
    parser.addoption("--gpu", action="store_true", help="use real GPUs in place of stand-ins")


def pytest_configure():
    rule_coverage.record()


@pytest.fixture(scope="session", autouse=True)
def own_cache_of_traces(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def sweep(request):
    return Sweep(request.config.getoption("long"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a sweep in which a case failed. The counts go into the report, which xdist passes on."""
    result = yield
    if sweep := getattr(item, "funcargs", {}).get("sweep"):
        item.user_properties.append(("sweep", dict(sweep.counts)))
        if sweep.failures:
            pytest.fail("\n".join(sweep.failures), pytrace=False)
    return result


def pytest_terminal_summary(terminalreporter):
    totals = defaultdict(Counter)
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            if counts := dict(getattr(report, "user_properties", ())).get("sweep"):
                totals[report.nodeid.partition("[")[0]].update(counts)
    for name, counts in sorted(totals.items()):
        listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        terminalreporter.write_line(f"{name}: {listed}")


@pytest.fixture
def standard_ops(monkeypatch):
    """Quantized weights are written as DequantizeLinear, so that a test can read their codes."""
    monkeypatch.setattr("meshwright.lowering.quant.kernels.matrix_of", lambda value, axis: None)
