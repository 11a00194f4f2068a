import numpy as np
from meshwright.base.fitting import fit
from pytest import approx


def test_figures_are_found_from_far_away_and_an_idle_one_stays():
    sizes = np.array([1, 10, 100, 1000])

    def errors(latency, rate, idle):
        return np.log((latency + sizes / rate) / (20 + sizes / 0.5))

    found = fit(errors, {"latency": 1, "rate": 30, "idle": 7}, pull=0.05)
    assert found == approx({"latency": 20, "rate": 0.5, "idle": 7}, rel=0.02)
