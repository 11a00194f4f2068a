import rule_coverage


def pytest_configure():
    rule_coverage.record()
