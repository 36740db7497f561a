import pytest
import scanpy as sc
from helpers import run, small


@pytest.fixture(scope="session")
def _marked():
    adata = run(small(), n_members=5, config=None)
    logged = adata.copy()
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    sc.tl.rank_genes_groups(logged, "cell_type", method="wilcoxon")
    adata.uns["wilcoxon"] = logged.uns["rank_genes_groups"]
    return adata


@pytest.fixture
def marked(_marked):
    """A fully trained ensemble, and Wilcoxon's ranking under the key `wilcoxon`."""
    return _marked.copy()
