"""The nearest gene of each peak."""

from __future__ import annotations

import pandas as pd

from resvae._data.modalities import Data, get_modalities
from resvae._docs import document_parameters
from resvae._genomics.annotation import build_layout, find_nearest_genes, get_muon_annotation, look_up_nearest_genes
from resvae._genomics.intervals import Intervals
from resvae._genomics.modalities import read_result_of_kind, replace_identifiers
from resvae._storage.tables import check_table_name, write_table


@document_parameters
def annotate_peaks(
    data: Data,
    annotation: Intervals | None = None,
    *,
    modality: str | None = None,
    key: str = "resvae",
    key_added: str = "annotate_peaks",
) -> None:
    """Find the gene whose start site is nearest to each peak.

    If the annotation marks protein-coding genes, by a biotype or by mRNA or CDS records, only those are considered.

    Parameters
    ----------
    data
        An object on which :func:`ensemble` has run, with features named like `chr1:100-200`.
    annotation
        The genes: a GTF, GFF3 or BED6 file, plain or gzipped, or a table with `chrom`, `start`, `end`,
        `strand`, and names in `gene_name` or its index. `None` takes Cell Ranger's genes and distances from
        `uns["atac"]["peak_annotation"]`, where muon keeps them.
    modality
        For a MuData. `None` takes the one whose features are peaks.
    {key}
    key_added
        The name of the table.

    Returns
    -------
    Stores a table for :func:`resvae.get.table` and :func:`resvae.pl.peak_distances`, with a row for every peak:
    `feature`, `gene` and `distance`. That is counted from the start site to the peak's nearest base, and is negative
    upstream of the gene and 0 if the peak covers the site. A peak without a gene has an empty name and NaN.
    From then on, :func:`resvae.get.features`, exported tables and plots give each peak with its gene. So do the results
    that are read from the same fit, such as those of :func:`compare`.

    Examples
    --------
    >>> import resvae as rv
    >>> mdata = rv.datasets.multiome((60, 40), n_genes=60)
    >>> rv.tl.ensemble(mdata, "cell_type", modality="atac", n_members=3)
    >>> rv.tl.annotate_peaks(mdata, mdata["rna"].var)
    >>> rv.get.table(mdata, "annotate_peaks").loc[2, ["gene", "distance"]].to_dict()
    {'gene': 'gene00', 'distance': 0.0}
    """
    check_table_name(key_added)
    modality, result = read_result_of_kind(data, key, modality, peaks=True)
    if annotation is None:
        annotation = get_muon_annotation(get_modalities(data, modality)[modality].uns)
    if isinstance(annotation, pd.DataFrame) and {"peak", "distance"} <= set(annotation):
        table = look_up_nearest_genes(result.features, annotation)
    else:
        table = find_nearest_genes(build_layout(result.features, annotation))
    table["gene"] = replace_identifiers(data, key, pd.Index(table["gene"]))
    table.insert(0, "feature", result.features)
    write_table(data, key, key_added, table, modality=modality, uses_sets=False)
