"""Paired RNA and ATAC counts with planted markers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import mudata
import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from resvae._docs import document_parameters
from resvae._genomics.simulate import write_simulated_files

from ._counts import draw_negative_binomial
from ._planted import planted_markers

_GENES_PER_CHROMOSOME = 200
_GENE_SPACING = 20_000  # bases; the peaks of adjacent genes do not interleave
_PEAK_WIDTH = 400  # bases; as is usual in ATAC-seq
_PEAK_OFFSETS = np.array([[-7500, -4500], [-4000, -600], [-100, 100], [1000, 7500]])  # ranges, from the start site
_REGULATORY_FRACTION = 0.7  # of a marker gene's peaks; the others are no markers


@document_parameters
def multiome(
    label_sizes: Sequence[int] = (200, 150, 120, 80),
    *,
    n_genes: int = 600,
    n_markers: int = 15,
    fold: float = 4.0,
    coupling: float = 0.0,
    folder: str | Path | None = None,
    rng: int | np.random.Generator | None = 0,
) -> MuData:
    """Simulate RNA and ATAC counts of the same cells, in which marker peaks lie near marker genes.

    Each gene has four peaks within 8 kb of its start site.

    Parameters
    ----------
    label_sizes
        The number of cells in each label.
    n_genes
        The number of genes.
    n_markers
        Marker genes per label.
    fold
        A marker's mean in its label over that in the others.
    coupling
        From 0 to 1: how closely a marker peak follows its gene's counts among the cells of one label. At 0 the two
        share only their label.
    folder
        Also write `genome.fa`, `motifs.jaspar` and `fragments.tsv.gz` here, which needs the `genome` extra. Most of
        a label's marker peaks hold the motif that is named after it, and its cells have a footprint there.
        `transcription_factors.jaspar` names each such motif after three genes, as if they were one family. Only
        one of them is a marker of the label, and `mdata["rna"].var["regulator_of"]` gives that label.
    {rng}

    Returns
    -------
    The modalities `rna` and `atac`, with `obs["cell_type"]` and `var["marker_of"]` (missing for other features).
    `mdata["rna"].var` has `chrom`, `start`, `end` and `strand`, and so serves as a gene annotation.
    `mdata["atac"].var["gene"]` is the gene that each peak was simulated near.

    Examples
    --------
    >>> import resvae as rv
    >>> mdata = rv.datasets.multiome((30, 20), n_genes=100)
    >>> mdata["rna"].shape, mdata["atac"].shape
    ((50, 100), (50, 400))
    """
    if not 0 <= coupling <= 1:
        raise ValueError(f"coupling must be from 0 to 1, not {coupling!r}.")
    generator = np.random.default_rng(rng)
    rna = planted_markers(label_sizes, n_genes=n_genes, n_markers=n_markers, fold=fold, mean_count=1, rng=generator)
    chrom, index_on_chromosome = np.divmod(np.arange(n_genes), _GENES_PER_CHROMOSOME)
    tss, length = (index_on_chromosome + 1) * _GENE_SPACING, generator.integers(2000, 9000, n_genes)
    is_forward = generator.random(n_genes) < 0.5
    rna.var["chrom"] = pd.Categorical([f"chr{number + 1}" for number in chrom])
    rna.var["start"] = np.where(is_forward, tss, tss + 1 - length)
    rna.var["end"] = rna.var["start"] + length
    rna.var["strand"] = pd.Categorical(np.where(is_forward, "+", "-"))

    atac = _simulate_peaks(rna, tss, fold, coupling, generator)
    if folder is not None:
        write_simulated_files(rna, atac, Path(folder).expanduser(), generator)
    # mudata 0.3 warns unless it is told to behave as 0.4 does.
    with mudata.set_options(pull_on_update=False) if hasattr(mudata, "set_options") else nullcontext():
        mdata = MuData({"rna": rna, "atac": atac})
    mdata.obs["cell_type"] = rna.obs["cell_type"]
    return mdata


def _simulate_peaks(rna: AnnData, tss: np.ndarray, fold: float, coupling: float, rng: np.random.Generator) -> AnnData:
    offsets = rng.integers(_PEAK_OFFSETS[:, 0], _PEAK_OFFSETS[:, 1], size=(rna.n_vars, len(_PEAK_OFFSETS)))
    starts = (tss[:, None] + offsets).ravel() - _PEAK_WIDTH // 2
    genes = rna.var.iloc[np.repeat(np.arange(rna.n_vars), len(_PEAK_OFFSETS))]
    marker_of = genes["marker_of"].where(rng.random(len(genes)) < _REGULATORY_FRACTION).array
    names = [f"{chrom}:{start}-{start + _PEAK_WIDTH}" for chrom, start in zip(genes["chrom"], starts, strict=True)]
    is_marker = rna.obs["cell_type"].cat.codes.to_numpy()[:, None] == marker_of.codes
    means = rng.lognormal(0, 0.35, (rna.n_obs, 1)) * rng.lognormal(np.log(0.15), 0.6, len(names))
    if coupling:
        is_coupled = marker_of.codes >= 0
        means[:, is_coupled] *= 1 + coupling * (_divide_by_expected(rna, genes.index[is_coupled]) - 1)
    return AnnData(
        draw_negative_binomial(means * np.where(is_marker, fold, 1), 0.1, rng),
        obs=rna.obs.copy(),
        var=pd.DataFrame({"marker_of": marker_of, "gene": pd.Categorical(genes.index)}, names),
    )


def _divide_by_expected(rna: AnnData, genes: pd.Index) -> np.ndarray:
    """Return cells by `genes`: the counts over what the cell's label and library size predict."""
    matrix = sparse.csr_array(rna.X)
    counts, labels = matrix[:, rna.var_names.get_indexer(genes)].toarray(), rna.obs["cell_type"].to_numpy()
    sizes = pd.Series(matrix.sum(axis=1))
    fractions = (sizes / sizes.groupby(labels).transform("sum")).to_numpy()
    expected = fractions[:, None] * pd.DataFrame(counts).groupby(labels).transform("sum").to_numpy()
    return np.divide(counts, expected, out=np.ones(counts.shape), where=expected > 0)
