"""Counts with planted markers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from resvae._docs import document_parameters

from ._counts import draw_negative_binomial, generate_names


@document_parameters
def planted_markers(
    label_sizes: Sequence[int] = (400, 250, 150, 100, 60),
    *,
    n_genes: int = 2000,
    n_markers: int = 20,
    fold: float = 4.0,
    mean_count: float = 0.5,
    dispersion: float = 0.3,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate negative binomial counts in which each label has its own markers.

    Library size differs between cells, and threefold between labels.

    Parameters
    ----------
    label_sizes
        The number of cells in each label.
    n_genes
        The number of genes.
    n_markers
        Markers per label.
    fold
        A marker's mean in its label over that in the others. Below 1 it is depleted.
    mean_count
        Of the median gene in the median cell.
    dispersion
        The variance of a count is `mean + dispersion * mean**2`.
    {rng}

    Returns
    -------
    Counts, with `obs["cell_type"]`, `var["marker_of"]` (missing for other genes) and `var["base_mean"]`.

    Examples
    --------
    >>> import resvae as rv
    >>> int(rv.datasets.planted_markers((30, 20), n_genes=100).var["marker_of"].count())
    40
    """
    label_count, generator = len(label_sizes), np.random.default_rng(rng)
    if n_markers * label_count > n_genes:
        raise ValueError(f"{label_count} labels with {n_markers=} need more than {n_genes=}.")
    names, label = (
        generate_names("type", label_count),
        generator.permutation(np.repeat(np.arange(label_count), label_sizes)),
    )
    marker_of = np.full(n_genes, -1)
    marker_of[generator.permutation(n_genes)[: n_markers * label_count]] = np.repeat(np.arange(label_count), n_markers)
    base = generator.lognormal(np.log(mean_count), 1.2, n_genes)
    library_size = generator.permutation(3 ** np.linspace(-0.5, 0.5, label_count))[label] * generator.lognormal(
        0, 0.35, len(label)
    )
    means = library_size[:, None] * base * np.where(label[:, None] == marker_of, fold, 1)
    return AnnData(
        draw_negative_binomial(means, dispersion, generator),
        obs=pd.DataFrame({"cell_type": pd.Categorical.from_codes(label, names)}, generate_names("cell", len(label))),
        var=pd.DataFrame(
            {"marker_of": pd.Categorical.from_codes(marker_of, names), "base_mean": base},
            generate_names("gene", n_genes),
        ),
    )
