"""Common transforms of counts, and a depth null for the values that are recovered from them."""

import anndata as ad
import numpy as np
from scipy import sparse, stats

from resvae._data.matrix import choose_matrix


def simulate_counts(n_cells=600, n_genes=2000, library_size=2000, seed=0):
    """Return counts of one cell type, with a few very common genes and many rare ones."""
    rng = np.random.default_rng(seed)
    rates = rng.lognormal(0, 1.8, n_genes)
    means = np.outer(rng.lognormal(np.log(library_size), 0.35, n_cells), rates / rates.sum())
    return sparse.csr_matrix(rng.poisson(rng.gamma(5, means / 5)), dtype=np.float32)


def map_values(values, function):
    values = values.copy()
    values.data = function(values.data).astype(np.float32)
    values.eliminate_zeros()
    return values


def repeat_by_cell(values, numbers):
    return np.repeat(numbers, values.getnnz(axis=1))


def normalise(values, total=1e4):
    sums = values.sum(axis=1).A1
    return map_values(values, lambda data: data * (total or np.median(sums)) / repeat_by_cell(values, sums))


def log_normalise(values, total=1e4, base=np.e):
    return map_values(normalise(values, total), lambda data: np.log1p(data) / np.log(base))


def subtract_ambient(counts, proportion=0.12):
    ambient = proportion * (counts.sum(axis=0).A1 / counts.sum())[counts.indices]
    return map_values(
        counts, lambda data: np.maximum(data - ambient * repeat_by_cell(counts, counts.sum(axis=1).A1), 0)
    )


def add_fractional_reads(counts):
    """Return mostly integer counts and some fractions, as alevin gives."""
    draws = np.random.default_rng(0).random((2, counts.nnz))
    return map_values(counts, lambda data: data - (draws[0] < 0.15) * draws[1])


def divide_by_length(values):
    lengths = np.random.default_rng(1).lognormal(0.7, 0.7, values.shape[1])
    return map_values(values, lambda data: data / lengths[values.indices])


def scale_features(values, most=np.inf):
    return map_values(values, lambda data: np.minimum(data / values.toarray().std(axis=0)[values.indices], most))


def smooth_cells(values):
    """Replace each cell with the mean of 15 neighbours on a ring."""
    return sparse.csr_matrix(np.mean([np.roll(values.toarray(), shift, axis=0) for shift in range(15)], axis=0))


def binarise(values):
    return map_values(values, np.ones_like)


def join_cells(first, second, proportion=0.8):
    cut = int(proportion * first.shape[0])
    return sparse.vstack([first[:cut], second[cut:]], format="csr")


def _wrap_block(start, block):
    return [(start, block)]


def _append_blocks(total, addition):
    return (total or []) + addition


def read_linear_values(matrix, n_threads=1):
    """Return the blocks of `Matrix.reduce_blocks`, concatenated."""
    matrix = matrix if hasattr(matrix, "reduce_blocks") else choose_matrix(ad.AnnData(matrix))
    starts, blocks = zip(*matrix.reduce_blocks(_wrap_block, _append_blocks, n_threads=n_threads), strict=True)
    assert list(starts) == np.cumsum([0, *(block.shape[0] for block in blocks[:-1])]).tolist()
    return sparse.csr_matrix(sparse.vstack(blocks))


def count_false_genes_from_depth(counts, transform, read=read_linear_values):
    """Thin half of the cells to a third, and count the genes whose mean proportions differ 1.5-fold at 5% FDR."""
    rng = np.random.default_rng(0)
    thin = rng.random(counts.shape[0]) < 0.5
    values = read(
        transform(map_values(counts, lambda x: rng.binomial(x.astype(int), repeat_by_cell(counts, 1 - thin * 2 / 3))))
    )
    proportions, means, variances = normalise(values, 1).toarray(), [], []
    one_count = np.array([np.quantile(row[row > 0], 0.25) for row in proportions])
    for half in (thin, ~thin):
        weights = np.sqrt(values.getnnz(axis=1)[half])
        weights /= weights.sum()
        means.append(weights @ proportions[half])
        # Without Poisson noise as a floor, a gene that the thin half misses by chance would have no variance there.
        poisson = weights**2 @ one_count[half] * proportions.mean(axis=0)
        variances.append(np.maximum(weights**2 @ (proportions[half] - means[-1]) ** 2, poisson))
    statistic = np.abs(means[0] - means[1]) / np.sqrt(sum(variances) + 1e-30)
    significant = stats.false_discovery_control(2 * stats.t.sf(statistic, min(thin.sum(), (~thin).sum()) - 1)) < 0.05
    return int((significant & (np.abs(np.log((means[0] + 3e-5) / (means[1] + 3e-5))) > np.log(1.5))).sum())
