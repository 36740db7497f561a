"""A gene's locus: accessibility by label, and arcs to the linked peaks."""

from __future__ import annotations

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from mudata import MuData
from scipy import sparse

from resvae._data.factors import Factor
from resvae._data.modalities import get_modalities
from resvae._docs import document_parameters
from resvae._genomics.cells import CountReader, read_result_design
from resvae._genomics.modalities import read_link_table
from resvae._genomics.peaks import parse_peaks
from resvae._messages import build_unknown_name_error, check_choice
from resvae._storage.results import read_result

from ._common import create_axes, finish_plot, format_display_names, get_label_colors, get_palette

_TRACK_HEIGHT = 0.3  # inches
_ARC_HEIGHT = 1.0  # inches
_MIN_PEAK_WIDTH = 0.005  # of the window; a narrower peak would be invisible
_MIN_FLANK = 10_000  # bases on each side of the links
_UNASSIGNED_COLOR = "0.35"


@document_parameters
def peak_links(
    mdata: MuData,
    gene: str,
    *,
    name: str = "peak_links",
    fdr: float = 0.05,
    max_distance: int | None = None,
    factor: str | None = None,
    key: str = "resvae",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Draw the peaks around a gene in each label, the gene's expression, and an arc to each linked peak.

    All tracks have one scale. An arc has its label's colour and a depth that is proportional to its score. It is
    solid if the link also holds within labels.

    Parameters
    ----------
    mdata
        An object on which :func:`resvae.tl.link_peaks` has run.
    gene
        A name, symbol or identifier.
    {name}
    fdr
        The largest `pval_adj` that gets an arc.
    max_distance
        Draw the peaks up to this many bases from the start site. `None` spans the links, or all peaks if there is none.
    factor
        The factor whose labels are the tracks. `None` takes that of the best link.
    {key, ax, show}
    """
    table = read_link_table(mdata, key, name)
    pairs = _get_gene_pairs(table, gene)
    pairs = pairs.join(parse_peaks(pairs["peak"]))
    pairs = pairs[pairs["chrom"] == pairs["chrom"][0]]
    pairs = pairs.assign(centre=(pairs["start"] + pairs["end"]) / 2, is_link=pairs["pval_adj"] <= fdr)
    left, right = _choose_window(pairs, max_distance)
    sites, identifier, symbol = pairs.drop_duplicates("tss"), pairs["gene"][0], pairs.get("symbol", pairs["gene"])[0]
    chrom, pairs = pairs["chrom"][0], pairs[pairs["centre"].between(left, right)]
    links = pairs[pairs["is_link"]]

    factor = factor or next(filter(None, links["factor"]), None)
    labels, accessibility = _compute_label_means(mdata, key, table.attrs["atac"], factor, pairs["peak"])
    expression = _compute_label_means(mdata, key, table.attrs["rna"], labels.name, pd.Series([identifier]))[1]
    names = accessibility.index
    colors = get_label_colors(mdata, table.attrs["atac"], labels.name, names, get_palette(len(names)))

    ax = create_axes(ax, 8, 1.2 + _ARC_HEIGHT + _TRACK_HEIGHT * len(names))
    baselines, arc_depth = np.arange(len(names))[::-1], _ARC_HEIGHT / _TRACK_HEIGHT
    widths = np.maximum(pairs["end"] - pairs["start"], _MIN_PEAK_WIDTH * (right - left))
    heights = 0.9 * accessibility.to_numpy() / accessibility.to_numpy().max(initial=1e-12)
    for baseline, track, color in zip(baselines, heights, colors, strict=True):
        ax.axhline(baseline, color="0.85", linewidth=0.6, zorder=0)
        ax.bar(pairs["centre"], track, widths, baseline, color=color, linewidth=0)
    ax.bar(links["centre"], len(names), 2 * widths[links.index], color="0.93", linewidth=0, zorder=-1)
    color_of_label = {(labels.name, label): color for label, color in zip(names, colors, strict=True)}
    _draw_arcs(ax, links, color_of_label, 0.85 * arc_depth)
    for site in sites.itertuples():
        ax.plot(site.tss, -0.25, marker=">" if site.strand > 0 else "<", color="black", markersize=6, zorder=4)
    ax.set(xlim=(left, right), ylim=(-arc_depth - 0.3, len(names)), xlabel=f"{format_display_names([chrom])[0]} (kb)")
    ax.set_title(
        f"{format_display_names([symbol])[0]}: {len(links)} of {len(pairs)} peaks linked at pval_adj ≤ {fdr:g}",
        loc="left",
    )
    ax.set_yticks(baselines + 0.4, format_display_names(names), fontsize="small")
    ax.xaxis.set(major_locator=MaxNLocator(5), major_formatter=FuncFormatter(lambda x, _: f"{x / 1000:,.8g}"))
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)

    side = ax.inset_axes((1.02, 0, 0.14, 1), ylim=ax.get_ylim(), frame_on=False, xticks=[], yticks=[])
    side.barh(baselines, expression.iloc[:, 0].reindex(names), 0.8, align="edge", color=colors)
    side.set_title("expression", fontsize="small", loc="left")
    if len(links):
        handles = [Line2D([], [], color=_UNASSIGNED_COLOR, linestyle=style) for style in ("-", "--")]
        texts = ["holds within labels", "between labels only"]
        ax.legend(
            handles, texts, loc="lower left", bbox_to_anchor=(1, 0), frameon=False, fontsize="small", handlelength=2
        )
    return finish_plot(ax, show)


def _get_gene_pairs(table: pd.DataFrame, gene: str) -> pd.DataFrame:
    """Return the rows of one gene. Of several with the same symbol, take the one with the best score."""
    symbols = table.get("symbol", table["gene"])
    matches = table["gene"][(table["gene"] == gene) | (symbols == gene)]
    if matches.empty:
        raise build_unknown_name_error("gene with a peak in range named", gene, symbols.unique())
    return table[table["gene"] == matches.iloc[0]].reset_index(drop=True)


def _choose_window(pairs: pd.DataFrame, max_distance: int | None) -> tuple[float, float]:
    if max_distance is not None:
        if max_distance <= 0:
            raise ValueError(f"max_distance must be a positive number of bases, not {max_distance!r}.")
        return max(pairs["tss"].min() - max_distance, 0), pairs["tss"].max() + max_distance
    positions = (pairs[pairs["is_link"]] if pairs["is_link"].any() else pairs)[["start", "end", "tss"]].to_numpy()
    flank = max(0.15 * np.ptp(positions), _MIN_FLANK)
    return max(positions.min() - flank, 0), positions.max() + flank


def _compute_label_means(
    mdata: MuData, key: str, modality: str, factor: str | None, features: pd.Series
) -> tuple[Factor, pd.DataFrame]:
    """Return the factor, and its labels by `features`: the counts as a fraction of the label's total."""
    result = read_result(mdata, key, modality)
    design = read_result_design(mdata, modality, result)
    factors = {candidate.name: candidate for candidate in design.get_factors("compared", "within")}
    factor = factor or next(iter(factors))
    check_choice("factor", factor, factors)
    matrix, labels = CountReader.from_result(get_modalities(mdata)[modality], result).matrix, factors[factor]
    columns = matrix.features.get_indexer(features)
    if (columns < 0).any():
        raise build_unknown_name_error(
            f"feature in modality {modality!r} named", features[columns < 0].iloc[0], matrix.features
        )
    sums, totals = sparse.csr_array((len(labels.labels), len(features))), np.zeros(len(labels.labels))
    for cells, counts, library_sizes in CountReader(matrix, columns).iterate_blocks():
        sums += labels.memberships[cells].T @ counts
        totals += labels.memberships[cells].T @ library_sizes
    return labels, pd.DataFrame(sums.toarray() / np.maximum(totals, 1)[:, None], labels.labels)


def _draw_arcs(ax: Axes, links: pd.DataFrame, color_of_label: dict, max_depth: float) -> None:
    angles = np.linspace(0, np.pi, 60)
    depths = max_depth * (links["score"] / max(links["score"].max(), 1e-12)).clip(0.1)
    for link, depth in zip(links.itertuples(), depths, strict=True):
        ax.plot(
            link.tss + (link.centre - link.tss) * (1 - np.cos(angles)) / 2,
            -0.25 - depth * np.sin(angles),
            color=mpl.colors.to_rgba(color_of_label.get((link.factor, link.group), _UNASSIGNED_COLOR)),
            linestyle="-" if link.holds_within else "--",
            linewidth=1.3,
            label=link.peak,
        )
