"""Counts with known programs."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

PROGRAM_SIZE = 20


def simulate_programs(programs=(), *, cell_count=600, gene_count=240, fold=4, depth_sd=0.4, seed=0):
    """Return three types in four donors. Program `i`, a mask of cells, raises the `i`-th 20 genes by `fold`.

    Types cycle through the cells, and donors are consecutive quarters. Type `i` has the `i`-th 20 genes from the end.
    """
    rng, cells = np.random.default_rng(seed), np.arange(cell_count)
    means = np.tile(rng.lognormal(0, 0.5, gene_count), (cell_count, 1))
    for index in range(3):
        means[cells % 3 == index, gene_count - (index + 1) * PROGRAM_SIZE : gene_count - index * PROGRAM_SIZE] *= 8
    for index, is_active in enumerate(programs):
        means[is_active, index * PROGRAM_SIZE : (index + 1) * PROGRAM_SIZE] *= fold
    counts = rng.poisson(means * rng.lognormal(0, depth_sd, (cell_count, 1)) * rng.gamma(10, 0.1, means.shape))
    obs = {
        "cell_type": [f"type{cell % 3}" for cell in cells],
        "donor": [f"d{4 * cell // cell_count}" for cell in cells],
    }
    return ad.AnnData(
        sparse.csr_matrix(counts, dtype=np.float32),
        pd.DataFrame(obs, [f"cell{cell}" for cell in cells], dtype="category"),
        pd.DataFrame(index=[f"gene{gene}" for gene in range(gene_count)]),
    )


def draw_active_cells(fraction, seed, cell_count=600):
    return np.random.default_rng([seed, 1]).random(cell_count) < fraction


def list_program_genes(index):
    return {f"gene{gene}" for gene in range(index * PROGRAM_SIZE, (index + 1) * PROGRAM_SIZE)}
