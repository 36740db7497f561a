import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import run


@pytest.fixture(scope="session")
def _study():
    """Six donors in two conditions. Genes 0 to 4 rise in all types, 5 to 9 only in Mono, and Rare is never treated."""
    rng = np.random.default_rng(0)
    design = [["ctrl", "stim"], ["B", "Mono", "T", "Rare"], list("abcdef"), range(15)]
    obs = pd.MultiIndex.from_product(design, names=["condition", "cell_type", "donor", "cell"]).to_frame(index=False)
    obs = obs.query("cell_type != 'Rare' or condition == 'ctrl'").query("donor != 'f' or cell < 5")
    obs = obs.drop(columns="cell").astype("category").rename(index=str)
    obs["sample"] = (obs["donor"].astype(str) + obs["condition"].astype(str)).astype("category")
    rates = np.full((len(obs), 200), 1.0) * rng.lognormal(0, 0.1, (6, 200))[obs["donor"].cat.codes]
    rates[obs.eval("condition == 'stim'"), :5] *= 5
    rates[obs.eval("condition == 'stim' and cell_type == 'Mono'"), 5:10] *= 8
    rates[:, -1] = 0
    adata = AnnData(rng.poisson(rates).astype(np.float32), obs, pd.DataFrame(index=[f"g{n}" for n in range(200)]))
    options = {"within": "cell_type"}
    run(adata, "condition", reference="ctrl", sample_key="donor", **options)
    return run(adata, "condition", sample_key="sample", key_added="unpaired", **options)


@pytest.fixture
def study(_study):
    return _study.copy()


@pytest.fixture(scope="session")
def noise(_fitted):
    adata = _fitted.copy()
    adata.obs["cell_type"] = np.random.default_rng(0).permutation(adata.obs["cell_type"].tolist())
    return run(adata)
