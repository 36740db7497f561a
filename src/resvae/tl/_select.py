"""Selection with other criteria."""

from __future__ import annotations

from resvae._data.modalities import Data, Names
from resvae._docs import document_parameters
from resvae._inference.selection import Cutoff, SelectionCriteria
from resvae._storage.results import read_results, write_results


@document_parameters
def select(
    data: Data,
    *,
    cutoff: Cutoff = "auto",
    bins: int = 5,
    fdr: float | None = 0.05,
    min_log2fc: float | None = None,
    min_pct: float | None = None,
    modality: Names = None,
    key: str = "resvae",
) -> None:
    """Select each group's features again, without retraining. Ranks do not change.

    Parameters
    ----------
    {data}
    cutoff
        How many of the best ranked features may be selected. `"auto"` keeps fold changes of 1.5 or more,
        or 1.28 against a control.
        `"binned"` is the paper's rule and `"elbow"` its forerunner. A count keeps that many, and `None` leaves the
        choice to the evidence. No rule is applied to fewer than 50 features.
    bins
        Of the binned rule.
    fdr
        The largest `pval_adj` of a selected feature. `None` asks for no evidence, and then noise gives sets too.
        `cutoff="binned", fdr=None` is the paper's selection.
    min_log2fc
        The smallest absolute `log2fc` of a selected feature. A value below the fold change of `cutoff="auto"` lowers
        that threshold too.
    min_pct
        The smallest fraction of cells that have the feature, from 0 to 1. It applies to `pct_in` for enriched features,
        and to `pct_out` for depleted ones.
    modality
        For a MuData: a name or several. `None` means all that ran.
    {key}

    Returns
    -------
    Rewrites `selected`, `confidence` and `rejection_reason` in `uns[key]`, and drops the tables that tools derived from
    other sets.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.tl.ensemble(adata, "cell_type", n_members=5)
    >>> rv.tl.select(adata, cutoff=1)
    >>> rv.get.feature_sets(adata, "Ery")
    {'Ery': ['EKLF']}
    """
    rule = SelectionCriteria(cutoff, bins, fdr, min_log2fc, min_pct)
    write_results(
        data, key, {name: result.reselect_features(rule) for name, result in read_results(data, key, modality).items()}
    )
