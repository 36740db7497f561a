import pytest

from resvae._storage import compression


@pytest.fixture
def compress_all(monkeypatch):
    """Store any result as a large one."""
    monkeypatch.setattr(compression, "_MAX_PLAIN_BYTES", 0)
    monkeypatch.setattr(compression, "_MIN_COMPRESSED_BYTES", 0)
    monkeypatch.setattr(compression, "_CHUNK_SIZE", 1000)
    monkeypatch.setattr(compression, "_EXACT_RANK_COUNT", 10)
