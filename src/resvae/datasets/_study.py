"""Counts from a study with donors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from ._counts import draw_negative_binomial, generate_names

_CELL_DISPERSION, _LIBRARY_LOG_SD, _GENE_LOG_SD = 0.3, 0.35, 1.2  # as in `planted_markers`
_SAMPLE_SIZE_LOG_SD = 0.7  # on the log scale: samples of real studies differ about tenfold in their cells
_TYPE_FOLD = 4.0  # as in `planted_markers`


def donor_study(
    n_donors: int = 4,
    *,
    paired: bool = True,
    type_sizes: Sequence[int] = (120, 60, 20),
    n_genes: int = 1000,
    n_planted: int = 30,
    fold: float = 4.0,
    donor_variation: float = 0.25,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate a treatment of several cell types in donors that differ from each other.

    Parameters
    ----------
    n_donors
        The number of samples in each condition.
    paired
        Whether each donor gives a sample of both conditions, or of one.
    type_sizes
        The cells of each type in a typical sample.
    n_genes
        The number of genes.
    n_planted
        The number of genes that respond in all types, of those that respond in the first type only, and of each type's
        markers.
    fold
        A responding gene's mean under `"stim"` over that under `"ctrl"`.
    donor_variation
        The typical standard deviation of a gene's log mean between donors. Samples of one donor differ by half of it.
    rng
        The seed.

    Returns
    -------
    Counts, with `cell_type`, `condition`, `donor` and `sample` in `obs`. `var["responds_in"]` is `"all"`, the first
    type or missing, and `var["marker_of"]` is a type or missing.

    Examples
    --------
    >>> import resvae as rv
    >>> rv.datasets.donor_study(3, n_genes=200).obs["sample"].nunique()
    6
    """
    generator, type_count, sample_count = np.random.default_rng(rng), len(type_sizes), 2 * n_donors
    if n_planted * (type_count + 2) > n_genes:
        raise ValueError(f"{type_count + 2} sets of {n_planted=} genes need more than {n_genes=}.")
    types, role = generate_names("type", type_count), np.full(n_genes, -1)
    role[generator.permutation(n_genes)[: n_planted * (type_count + 2)]] = np.repeat(
        np.arange(type_count + 2), n_planted
    )
    marker_of, responds_in = np.where(role < type_count, role, -1), np.where(role >= type_count, role - type_count, -1)

    stimulated = np.arange(sample_count) >= n_donors
    donor = np.arange(sample_count) % n_donors if paired else np.arange(sample_count)
    deviation = donor_variation * generator.lognormal(0, 0.4, n_genes)
    by_sample = generator.normal(size=(sample_count, n_genes))[donor] + generator.normal(
        0, 0.5, (sample_count, n_genes)
    )
    sample_means = generator.lognormal(np.log(0.5), _GENE_LOG_SD, n_genes) * np.exp(deviation * by_sample)

    sizes = generator.poisson(np.outer(generator.lognormal(0, _SAMPLE_SIZE_LOG_SD, sample_count), type_sizes))
    sample, cell_type = np.divmod(np.repeat(np.arange(sizes.size), sizes.ravel()), type_count)
    responding = stimulated[sample, None] & ((responds_in == 0) | ((responds_in == 1) & (cell_type[:, None] == 0)))
    means = (
        sample_means[sample] * np.where(responding, fold, 1) * np.where(cell_type[:, None] == marker_of, _TYPE_FOLD, 1)
    )
    means *= generator.lognormal(0, _LIBRARY_LOG_SD, (len(sample), 1))
    obs = {
        "cell_type": pd.Categorical.from_codes(cell_type, types),
        "condition": pd.Categorical.from_codes(stimulated[sample].astype(int), ["ctrl", "stim"]),
        "donor": pd.Categorical.from_codes(donor[sample], generate_names("donor", int(donor.max()) + 1)),
        "sample": pd.Categorical.from_codes(sample, generate_names("sample", sample_count)),
    }
    var = {
        "responds_in": pd.Categorical.from_codes(responds_in, ["all", types[0]]),
        "marker_of": pd.Categorical.from_codes(marker_of, types),
    }
    return AnnData(
        draw_negative_binomial(means, _CELL_DISPERSION, generator),
        obs=pd.DataFrame(obs, generate_names("cell", len(sample))),
        var=pd.DataFrame(var, generate_names("gene", n_genes)),
    )
