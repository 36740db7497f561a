"""Assembling the page."""

from __future__ import annotations

from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.colors import to_hex

from resvae._data.modalities import Data, Names, get_modalities
from resvae._docs import document_parameters
from resvae._storage.result import Result
from resvae._storage.results import read_result, read_results
from resvae._storage.schema import is_result
from resvae._storage.tables import list_table_names
from resvae.io._files import replace_atomically
from resvae.pl._common import get_group_colors

from . import figures, wording
from .analyses import describe_analyses
from .findings import compare_levels, describe_labels, summarize_stability
from .rejections import collect_rejections
from .section import PROGRAM_TABLE, Section
from .tables import PageData, encode_table
from .tree import build_report_tree

_MAX_REJECTION_ROWS = 200_000  # for all sections; a row adds about 10 bytes
_PACKAGES = ["resvae", "scvi-tools", "torch", "lightning", "scanpy", "anndata", "mudata", "numpy", "pandas"]

type _Results = dict[tuple[str, str | None], Result]
"""By key and modality."""


@document_parameters
def report(
    data: Data, path: str | Path, *, title: str | None = None, modality: Names = None, key: str = "resvae"
) -> None:
    """Write one HTML page that shows what was found, says what was tested, and needs no other file and no network.

    It has the embedding if there is one, the tree of labels, the dot plot, and each label's markers as a table that can
    be searched, sorted and downloaded as a workbook. A search for a feature that is in no set gives its statistics and
    the reason. A comparison with a control has volcano plots. Doubtful cells, programs, peak links, motifs and
    enrichment are shown if their tools have run. The object is not changed.

    Parameters
    ----------
    {data, path}
    title
        The page's heading. `None` names the factors.
    modality
        For a MuData: a name or several. `None` gives all that ran.
    {key}
    """
    results: _Results = {(key, name): result for name, result in read_results(data, key, modality).items()}
    results |= _read_program_results(data, results)
    sections, page, described = _list_sections(data, results), PageData(), set[str]()
    for (result_key, name), result in results.items():
        if result_key == key:
            own_sections = [section for section in sections if section.result is result]
            rejections = [collect_rejections(section, _MAX_REJECTION_ROWS // len(sections)) for section in own_sections]
            page.add_features(get_modalities(data, name)[name].var_names, result, rejections)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    factors = dict.fromkeys(section.factor for section in sections if section.key == key and not section.has_programs)
    with replace_atomically(path) as file:
        contents = [_describe_section(section, page, described) for section in sections]
        html = templates.get_template("page.html.j2").render(
            title=title or (f"Markers of {wording.format_list(factors)}" if factors else "Programs"),
            sections=contents,
            has_empty_result=any(result.groups.empty for result in results.values()),
            runs=[_describe_run(name, result) for (result_key, name), result in results.items() if result_key == key],
            versions={name: package.version for name in _PACKAGES for package in distributions(name=name)},
            columns=page.get_used_columns(),
            packed=page.serialize(),
        )
        file.write(html)


def _read_program_results(data: Data, results: _Results) -> _Results:
    """Return the results of `rv.tl.find_programs` in the modalities of `results`."""
    programs = {}
    for _, name in results:
        for key, entry in get_modalities(data, name)[name].uns.items():
            is_new = is_result(entry) and (key, name) not in results
            if (
                is_new
                and PROGRAM_TABLE in list_table_names(data, key, name)
                and not (result := read_result(data, key, name)).has_fit
            ):
                programs[key, name] = result
    return programs


def _list_sections(data: Data, results: _Results) -> list[Section]:
    parts = [(*location, factor) for location, result in results.items() for factor in result.groups["factor"].unique()]
    sections = []
    for index, (key, name, factor) in enumerate(parts):
        has_other_factors = any(other_key == key and other != factor for other_key, _, other in parts)
        has_other_modalities = any(other != name for _, other, _ in parts)
        qualifier = ", ".join([factor] * has_other_factors + [str(name)] * has_other_modalities)
        sections.append(Section(data, key, name, results[key, name], factor, f"part{index + 1}", qualifier))
    return sections


def _describe_section(section: Section, page: PageData, described: set[str]) -> dict[str, Any]:
    result, factor, levels = section.result, section.factor, section.levels
    colors = [to_hex(color) for color in get_group_colors(section.data, section.modality, result)]
    heading = "Programs" if section.has_programs else factor
    stability = encode_table(summarize_stability(section))
    tree = build_report_tree(section)
    is_new_tree = repr(tree) not in described  # paired modalities store the same tree
    described.add(repr(tree))
    return {
        "anchor": section.anchor,
        "heading": heading if section.modality is None else f"{heading} ({section.modality})",
        "qualifier": section.qualifier,
        "has_programs": section.has_programs,
        "comparison": wording.describe_comparison(result, factor),
        "omitted_labels": wording.format_list(section.omitted_labels),
        "detected": wording.format_count(result.detected.sum(), "feature"),
        "rule": wording.describe_selection(result, factor),
        "level_rule": wording.describe_selection(result.select_level(levels[0]), factor) if levels else "",
        "replicates": wording.describe_replicates(result, factor),
        "has_replicates": result.settings.sample_key is not None,
        "shows_rivals": section.shows_rivals,
        "embedding": figures.draw_embedding(section, colors),
        "tree": tree if is_new_tree else None,
        "figures": [] if section.has_programs else list(figures.draw_marker_plots(section)),
        "responses": list(figures.draw_response_plots(section)),
        "volcanoes": figures.draw_volcano_plots(section),
        "labels": [label | {"color": colors[label["row"]]} for label in describe_labels(section, None, page)],
        "within": result.settings.within,
        "by_level": [label for level in levels for label in describe_labels(section, level, page)],
        "level_comparisons": compare_levels(section, page),
        "omitted_levels": wording.format_list(level for level in result.levels if level not in levels),
        "analyses": _add_analyses(section, page, described),
        "stability": page.add_table(f"stability of {factor}", "diagnostics", stability),
    }


def _add_analyses(section: Section, page: PageData, described: set[str]) -> list[dict[str, Any]]:
    analyses, entries = list(describe_analyses(section, described)), []
    headings = [analysis.heading for analysis in analyses]
    for index, analysis in enumerate(analyses):
        anchor = f"{section.anchor}-analysis{index + 1}"
        heading = analysis.heading + f": {analysis.name}" * (headings.count(analysis.heading) > 1)
        tables = {
            title: page.add_table(f"{title} ({analysis.name})", anchor, encode_table(table))
            for title, table in analysis.tables.items()
            if len(table)
        }
        entries.append(vars(analysis) | {"heading": heading, "anchor": anchor, "tables": tables})
    return entries


def _describe_run(modality: str | None, result: Result) -> dict[str, Any]:
    settings = asdict(result.settings)
    settings |= settings.pop("criteria")
    return {
        "suffix": "" if modality is None else f" ({modality})",
        "diverged": wording.format_list(map(str, result.settings.diverged)),
        "settings": {"Settings of the run": settings, "Settings of the first member": asdict(result.configs[0])},
    }
