import pytest
from preprocessing import simulate_counts


@pytest.fixture(scope="session")
def counts():
    return simulate_counts()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("resvae._data.blocks._VALUES_PER_BLOCK", 20_000)
