import pickle

import mudata as md
import pytest
from helpers import run, small

import resvae as rv


@pytest.fixture
def adata():
    return small()


@pytest.fixture(scope="session")
def _fitted():
    return run(small())


@pytest.fixture
def fitted(_fitted):
    """The `adata` fixture after `run`."""
    return pickle.loads(pickle.dumps(_fitted))


@pytest.fixture
def mdata():
    rna = small()
    atac = rna[:, ::-1].copy()
    atac.var_names = [f"chr1:{start}-{start + 500}" for start in range(1000, 1000 * (atac.n_vars + 1), 1000)]
    return md.MuData({"rna": rna, "atac": atac})


@pytest.fixture
def no_training(monkeypatch):
    """Fail the test if any member starts to train."""
    assert rv.tl.ensemble
    monkeypatch.setattr("resvae.tl._ensemble.run_jobs", lambda *args: pytest.fail("training began"))
