"""Sweeps: tests that try many cases, of which `make test` runs a sample and `make test-long` all.

def test_every_case(sweep):
    for case in sweep.sample(CASES, 20):
        with sweep.trying(case.name):
            sweep.count("right" if compare(case) else "refused")
"""

import random
import traceback
from collections import Counter
from contextlib import contextmanager


class Sweep:
    """What the `sweep` fixture gives. The test fails at its end if any case did."""

    def __init__(self, is_long):
        self.is_long = is_long
        self.counts = Counter()
        self.failures = []

    def sample(self, cases, size):
        """All cases with `--long`. Otherwise `size` of them, in order, and the same in each run."""
        cases = list(cases)
        if self.is_long or len(cases) <= size:
            return cases
        return [cases[index] for index in sorted(random.Random(0).sample(range(len(cases)), size))]

    def count(self, outcome):
        """Count a case as "right", "refused" or the like. pytest prints the totals at its end."""
        self.counts[outcome] += 1

    @contextmanager
    def trying(self, name):
        """Count the case as wrong if it raises, and go on, so that one run shows every fault."""
        try:
            yield
        except Exception:
            self.count("wrong")
            self.failures.append(f"{name}\n{traceback.format_exc(limit=-3)}")
