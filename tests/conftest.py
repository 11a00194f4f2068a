import pytest
import rule_coverage


def pytest_configure():
    rule_coverage.record()


@pytest.fixture(scope="session", autouse=True)
def own_cache_of_traces(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
