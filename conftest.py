"""Settings for the tests and the doctests."""

import os

import hypothesis
import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

os.environ["TQDM_DISABLE"] = "1"
mpl.use("agg")
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Give each worker one thread, before any plugin starts a pool. Threads that compete for cores are very slow."""
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = os.environ["NUMBA_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
