"""Peak-gene links as BEDPE."""

from __future__ import annotations

from pathlib import Path

import pandas as pd
from mudata import MuData

from resvae._docs import document_parameters
from resvae._genomics.modalities import read_link_table
from resvae._genomics.peaks import parse_peaks

from ._files import check_suffix, replace_atomically


@document_parameters
def write_bedpe(
    mdata: MuData, path: str | Path, *, name: str = "peak_links", fdr: float = 0.05, key: str = "resvae"
) -> None:
    """Write the links of :func:`resvae.tl.link_peaks` as BEDPE, sorted by position, for IGV or bedtools.

    The first interval is the peak, and the second the gene's start site. The name is the gene, and the score is
    `score`. After the strands follow `pval_adj`, `confidence`, `group` and `holds_within` (1 or 0).

    Parameters
    ----------
    mdata
        An object on which :func:`resvae.tl.link_peaks` has run.
    path
        The file. A name that ends in `.gz` is compressed.
    name
        The `key_added` of :func:`resvae.tl.link_peaks`.
    fdr
        The largest `pval_adj` that is written. 1 writes all pairs.
    {key}
    """
    check_suffix(path, ".bedpe")
    links = read_link_table(mdata, key, name)
    links = links[links["pval_adj"] <= fdr].reset_index(drop=True)
    peaks = parse_peaks(links["peak"])
    records = peaks.assign(
        gene_chrom=peaks["chrom"],
        gene_start=links["tss"],
        gene_end=links["tss"] + 1,
        name=_format_field(links.get("symbol", links["gene"])),
        score=links["score"].map("{:.4g}".format),
        peak_strand=".",
        gene_strand=links["strand"].map({1: "+", -1: "-"}),
        pval_adj=links["pval_adj"].map("{:.3g}".format),
        confidence=links["confidence"].map("{:.3g}".format),
        group=_format_field(links["group"]),
        holds_within=links["holds_within"].astype(int),
    )
    with replace_atomically(path) as file:
        for fields in records.sort_values(["chrom", "start", "end", "gene_start"]).itertuples(index=False):
            print(*fields, sep="\t", file=file)


def _format_field(names: pd.Series) -> list[str]:
    """Replace white space, at which some readers split. A dot is BEDPE's missing value."""
    return ["_".join(name.split()) or "." for name in names]
