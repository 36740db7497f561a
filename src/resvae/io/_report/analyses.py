"""The findings of the tools that ran after the ensemble, each recognised by the columns of its stored table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from resvae import pl
from resvae._data.modalities import get_obs_column
from resvae._messages import UnknownNameError

from .figures import MAX_PLOTTED_LABELS, RenderedFigure, render_figure
from .section import PROGRAM_TABLE, Section
from .wording import format_count

_FDR = 0.05
_MAX_TERMS = 100  # further terms of a label mostly repeat the first ones' genes


@dataclass(frozen=True)
class Analysis:
    """One stored table as the page shows it. `tables` are by title."""

    heading: str
    name: str
    """Of the stored table."""
    summary: str
    tables: dict[str, pd.DataFrame]
    figures: list[RenderedFigure] = field(default_factory=list)


def describe_analyses(section: Section, described: set[str]) -> Iterator[Analysis]:
    """Yield the analyses of a section. `described` collects the tables that modalities share, to show each once."""
    for name, table in sorted(section.stored_tables.items(), key=lambda item: item[0] != PROGRAM_TABLE):
        if {"factor", "group", "term", "overlap", "fold", "pval_adj"} <= set(table):
            yield _describe_enrichment(section, name, table[table["factor"] == section.factor])
        elif {"factor", "motif", "activity", "pval_adj"} <= set(table):
            yield _describe_motifs(name, table[table["factor"] == section.factor])
        elif describe := next((function for column, function in _SHARED_TABLES.items() if column in table), None):
            identity = f"{section.key}: {name}: {table.head(100).to_json()}"
            if identity not in described:
                described.add(identity)
                yield describe(section, name, table)


def _render_from_cells(draw: Callable[[], Axes], title: str, caption: str) -> list[RenderedFigure]:
    """Render a plot that reads the cells. Return no figure if its labels or counts have changed or were removed."""
    try:
        return [render_figure(draw, title, caption, has_row_names=True)]
    except ValueError:
        return []


def _describe_enrichment(section: Section, name: str, table: pd.DataFrame) -> Analysis:
    best = table[table["pval_adj"] <= _FDR].groupby("group", sort=False).head(_MAX_TERMS)
    changes = {"down": "the features that are lower", "both": "the features that are higher or lower"}
    tested = changes.get(table.attrs.get("direction", "up"), "the selected features")
    tested += f" in {level}" if (level := table.attrs.get("within")) else ""
    if best.empty:
        return Analysis("Enrichment", name, f"No term is enriched among {tested}.", {})
    best = best.drop(columns="n_selected", errors="ignore")
    if "genes" in best:
        best["genes"] = best["genes"].str.replace(";", "; ")  # so that a line can break between them
    if "level" in best:
        best["group"] += " in " + best["level"]
    if "direction" in best:
        best["group"] += " (" + best["direction"] + ")"
    draw = partial(pl.enrichment, section.data, name, fdr=_FDR, show=False, **section.arguments)
    caption = "Of several terms that rest on the same genes, only the best is drawn."
    summary = (
        f"Terms that hold more of {tested} than chance would give, with an adjusted p of at most {_FDR}. "
        f"The table has up to {_MAX_TERMS} for each label."
    )
    figure = render_figure(draw, "The best terms of each label", caption, has_row_names=True)
    return Analysis("Enrichment", name, summary, {"terms": best}, [figure])


def _describe_motifs(name: str, table: pd.DataFrame) -> Analysis:
    if "gene" in table:
        table = table.assign(regulator=table.get("symbol", table["gene"])).drop(columns=["gene", "rank"])
        summary = "The factors that are expressed in a label, and whose motif is active in it, best first."
        return Analysis("Transcription factors", name, summary if len(table) else "None was found.", {"factors": table})
    best = table[(table["pval_adj"] <= _FDR) & (table["stat"] > 0)].groupby("group", sort=False).head(_MAX_TERMS)
    summary = f"The motifs whose peaks are more accessible in a label than similar peaks, at an adjusted p of {_FDR}."
    return Analysis("Motifs", name, summary if len(best) else "No motif is active.", {"motifs": best})


def _describe_doubtful_cells(section: Section, name: str, table: pd.DataFrame) -> Analysis:
    mislabeled, mixed = ((table["n_cells"] * table[status]).sum() for status in ("mislabeled", "mixed"))
    summary = (
        f"Of {format_count(table['n_cells'].sum(), 'cell')}, {mislabeled:,.0f} have the features of another label of "
        f"{table.attrs['factor']} instead of their own (mislabeled), and {mixed:,.0f} have those of two labels "
        "(mixed). A mixed cell is a doublet, or lies between two states."
    )
    tables = {"labels": table.rename(columns={"rival": "resembles"})}
    columns = {
        "group": section.result.labels[table.attrs["factor"]].column,
        "status": f"{name}_status",
        "label_score": f"{name}_score",
    }
    try:
        cells = pd.DataFrame(
            {title: get_obs_column(section.data, section.modality, str(column)) for title, column in columns.items()}
        )
    except UnknownNameError:
        return Analysis("Doubtful cells", name, summary, tables)
    cells = cells[cells["status"].isin(["mislabeled", "mixed"])].sort_values("label_score")
    tables["doubtful cells"] = cells.rename_axis("cell").reset_index()
    draw = partial(pl.label_scores, section.data, name=name, modality=section.modality, key=section.key, show=False)
    caption = "Each dot is a cell. Beside a label stands the percentage of its cells that are doubtful."
    figures = (
        _render_from_cells(draw, "How well each cell fits its label", caption)
        if len(table) <= MAX_PLOTTED_LABELS
        else []
    )
    return Analysis("Doubtful cells", name, summary, tables, figures)


def _describe_peak_links(section: Section, name: str, table: pd.DataFrame) -> Analysis:
    links = table[table["pval_adj"] <= _FDR]
    links = links.assign(linked_gene=links.get("symbol", links["gene"]), link_score=links["score"])
    summary = (
        f"Of {format_count(len(table), 'pair')} of a gene and a nearby peak, {len(links):,} rise and fall together, "
        f"with an adjusted p of at most {_FDR}. A link that also holds within labels is more than a shared cell type."
    )
    caption = "A track shows the peaks in one label. An arc is a link, and is solid if it holds within labels."
    figures = []
    if len(links):
        data: Any = section.data
        draw = partial(pl.peak_links, data, links["gene"].iloc[0], name=name, fdr=_FDR, key=section.key, show=False)
        figures = _render_from_cells(draw, f"The strongest link, at {links['linked_gene'].iloc[0]}", caption)
    return Analysis(
        "Peaks linked to genes", name, summary, {"links": links.drop(columns=["gene", "confidence"])}, figures
    )


def _describe_programs(section: Section, name: str, table: pd.DataFrame) -> Analysis:
    draw = partial(pl.programs, section.data, key=section.key, show=False)
    caption = "The colour is the fraction of a label's cells in which a program is active."
    summary = "A program that resembles a label is likely ambient RNA or doublets of that label."
    table = table.rename(columns={"group": "program", "confidence": "program_confidence"}).drop(
        columns="n_cells", errors="ignore"
    )
    return Analysis(
        "Overview", name, summary, {"programs": table}, _render_from_cells(draw, "The programs by label", caption)
    )


_SHARED_TABLES = {
    "mislabeled": _describe_doubtful_cells,
    "holds_within": _describe_peak_links,
    "active_fraction": _describe_programs,
}
"""By a column that only this tool's table has."""
