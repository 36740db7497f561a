"""Simulated studies with known effects of donors, batches and conditions."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

GENE_COUNT, RESPONSE_COUNT = 500, 50
IS_RESPONSIVE = np.arange(GENE_COUNT) < RESPONSE_COUNT


def build_obs(arms_by_donor="aaaabbbb", cell_count=60):
    """Return `cell_count` cells for each arm of each donor. An item of `arms_by_donor` lists one donor's arms."""
    samples = [(f"d{index}", arm, f"d{index}{arm}") for index, arms in enumerate(arms_by_donor) for arm in arms]
    return pd.DataFrame(np.repeat(samples, cell_count, axis=0), columns=["donor", "arm", "library"])


def simulate_counts(obs, deviations=None, log_folds=0.0, seed=0):
    """Return negative binomial counts.

    `deviations` maps a column of `obs` to the standard deviation of its log effects. `log_folds` is each cell's natural
    log fold change in the responsive genes.
    """
    rng = np.random.default_rng(seed)
    log_means = rng.normal(0.5, 1, GENE_COUNT) + np.outer(np.broadcast_to(log_folds, len(obs)), IS_RESPONSIVE)
    for column, deviation in ({"donor": 0.3} if deviations is None else deviations).items():
        codes = pd.factorize(obs[column])[0]
        log_means += rng.normal(0, deviation, (codes.max() + 1, GENE_COUNT))[codes]
    means = np.exp(log_means) * rng.lognormal(0, 0.3, (len(obs), 1)) * rng.gamma(5, 0.2, log_means.shape)
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(means), dtype=np.float32))
    adata.obs = obs.set_axis(adata.obs_names)
    return adata


def simulate_response(obs, **options):
    """Return counts in which the responsive genes are fourfold higher in arm b."""
    return simulate_counts(obs, log_folds=np.log(4) * (obs["arm"] == "b"), **options)


def count_responsive(features):
    """Return the numbers of responsive and of other genes in `features`."""
    is_responsive = IS_RESPONSIVE[np.asarray(features, int)]
    return is_responsive.sum(), (~is_responsive).sum()
