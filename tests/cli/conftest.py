import pytest

import resvae as rv
from resvae._cli import main


@pytest.fixture
def h5ad(adata, tmp_path):
    adata.write_h5ad(tmp_path / "in.h5ad")
    return tmp_path / "in.h5ad"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def resvae_run(out, monkeypatch):
    """Run the command with two linear members, and return its exit status."""
    # The report takes most of a small run's time. The tests that start a process write a real one.
    monkeypatch.setattr(rv.io, "report", lambda data, path, **_: path.write_text(""))
    defaults = ["--out", str(out), "--n-members=2", "--estimator=linear"]
    return lambda source, *options: main(["run", str(source), *defaults, *map(str, options)])
