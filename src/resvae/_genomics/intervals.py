"""Stranded intervals from a BED file, a GTF file or a table."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import pandas as pd
from bioframe import SCHEMAS

from resvae._messages import format_names

from .gene_models import (
    BIOTYPE_KEYS,
    EXON,
    GENE,
    SYMBOL_KEYS,
    coalesce_strings,
    extract_attribute,
    get_feature_levels,
    is_coding_type,
    keep_outermost_records,
    merge_exons,
    skip_child_records,
)
from .text import check_lines, parse_integers, read_columns, read_lines

type Intervals = str | Path | pd.DataFrame
_COLUMNS = ["chrom", "start", "end", "strand", "name", "id", "is_coding"]
_STRANDS = {"+": 1, "-": -1, "1": 1, "-1": -1, "1.0": 1, "-1.0": -1, ".": 0, "*": 0, "?": 0, "": 0}
_MAX_CHROMOSOME_LENGTH = 10**11  # bases; far beyond any that is known
# gtfparse, GenomicRanges, GFF3 readers, BioMart and Ensembl's databases use these names, and count from 1.
_ONE_BASED_CHROM_ALIASES = ("seqname", "seqnames", "seqid", "seq_id", "chromosome_name", "seq_region_name")
# Column names in lower case, in order of precedence.
_ALIASES = {
    "chrom": ("chrom", "chr", "chromosome", *_ONE_BASED_CHROM_ALIASES),
    "start": ("start", "chromstart", "start_position"),
    "end": ("end", "chromend", "end_position"),
    "strand": ("strand",),
    "name": (*SYMBOL_KEYS, "gene_symbols", "feature_name", "external_gene_name", "hgnc_symbol", "mgi_symbol", "name"),
    "id": ("gene_id", "gene_ids", "ensembl_gene_id"),
    "biotype": (*BIOTYPE_KEYS, "feature_type", "type"),
    "record_id": ("id",),
    "parent": ("parent", "transcript_id"),
    "exon": ("exon_id", "exon_number", "exon_rank", "ensembl_exon_id"),
    "attributes": ("attributes", "attribute", "group"),
}
_CHILD_FEATURE_TYPES = ("transcript", "exon", "cds")
_GENE_MODEL_ATTRIBUTE = r'gene_id "|\b(?:ID|Parent)='
# What a spreadsheet writes in the first cell of a summary row.
_SUMMARY_LABEL = r"(?i)(grand |sub)?(total|sum|mean|average|median|count)s?\b.*|.* total"
_BED_FORMAT = (
    "A BED line has the tab-separated fields chromosome, start (0-based) and end, and optionally name, score and "
    "strand (+ or -). A GTF file must be named .gtf or .gtf.gz."
)
_GTF_FORMAT = "A GTF line has nine fields, tab-separated: 4, 5 and 7 are the start (1-based), end and strand (+ or -)."
_BROWSER_LINE = re.compile(r'\s*"?(track|browser)\b')


def read_intervals(source: Intervals) -> pd.DataFrame:
    """Return `chrom`, `start` (0-based), `end` (exclusive), `strand` (1, -1 or 0), `name`, `id` and `is_coding`.

    `name` and `id` may be empty. Gene models are reduced by :func:`keep_outermost_records`.
    """
    if isinstance(source, pd.DataFrame):
        batches = [_parse_table(source)]
    elif not isinstance(source, str | Path):
        raise TypeError(f"Expected a GTF file, a BED file or a DataFrame, not {type(source).__name__}.")
    elif {".gtf", ".gff", ".gff3"} & set(Path(str(source).lower()).suffixes[-2:]):
        batches = list(_read_gtf(source))
    else:
        batches = list(_read_bed(source))
    if not any(map(len, batches)):
        raise ValueError(f"{'The table' if isinstance(source, pd.DataFrame) else source} holds no genes or intervals.")
    table = pd.concat([batch for batch in batches if len(batch)], ignore_index=True)
    if "level" in table:
        return keep_outermost_records(table)[_COLUMNS]
    # In any language, a last row that holds the column sums is a total.
    bounds = table[["start", "end"]]
    has_total = len(table) > 2 and table["chrom"].iloc[-1] not in set(table["chrom"][:-1])
    return table[: -1 if has_total and (bounds[:-1].sum() == bounds.iloc[-1]).all() else None][_COLUMNS]


def _drop_summary_rows(text: pd.DataFrame) -> pd.DataFrame:
    labels = [label for label in text["chrom"].unique() if re.fullmatch(_SUMMARY_LABEL, label.strip())]
    return text[~text["chrom"].isin(labels)]


def _parse_coordinates(text: pd.DataFrame, origin: int = 0) -> tuple[pd.DataFrame, pd.Series]:
    """Convert the coordinate columns, whose first base is `origin`, and mask the rows in which they are valid."""
    start, end = parse_integers(text["start"]), parse_integers(text["end"])
    chrom, strand = text["chrom"].str.strip(), text["strand"].str.strip().map(_STRANDS)
    is_valid = (chrom != "") & start.between(origin, end) & (end < _MAX_CHROMOSOME_LENGTH) & strand.notna()
    numbers = pd.DataFrame({"start": start - origin, "end": end, "strand": strand}).where(is_valid, 0).astype("int64")
    return text.assign(chrom=chrom, **numbers), is_valid


def _read_records(path: str | Path) -> Iterator[tuple[int, str]]:
    """Yield the lines, without browser directives, up to the FASTA section with which a GFF3 file may end."""
    lines = takewhile(lambda numbered: numbered[1][0] != ">", read_lines(path))
    return (numbered for numbered in lines if not _BROWSER_LINE.match(numbered[1]))


def _read_bed(path: str | Path) -> Iterator[pd.DataFrame]:
    # BEDOPS' gtf2bed keeps every exon, and puts the GTF's other fields after the sixth.
    schema = [*SCHEMAS["bed6"], "source", "feature", "frame", "attributes"]
    for text in map(_drop_summary_rows, read_columns(path, _read_records(path), schema)):
        table, is_valid = _parse_coordinates(text)
        is_header = table["chrom"].str.lower().isin(_ALIASES["chrom"]) & ~text["start"].str.contains(r"\d")
        is_title = (text["start"] + text["end"] == "") & (text.index < is_valid.idxmax() if is_valid.any() else False)
        check_lines(path, text, is_valid | is_header | is_title, _BED_FORMAT)
        table = table[is_valid]
        if table["attributes"].str.contains(_GENE_MODEL_ATTRIBUTE).any():
            yield _parse_attributes(table)
        else:
            names = table["name"].str.strip().mask(lambda name: name == ".", "")
            # Files that are converted from a GTF often have the biotype in the score field or after the strand.
            is_coding = table[["score", "source", "feature"]].apply(is_coding_type).any(axis=1)
            yield table.assign(name=names, id="", is_coding=is_coding)[_COLUMNS]


def _read_gtf(path: str | Path) -> Iterator[pd.DataFrame]:
    for text in map(_drop_summary_rows, read_columns(path, skip_child_records(_read_records(path)), SCHEMAS["gtf"])):
        field_counts = text["line"].map(lambda line: line.count("\t") + 1)
        check_lines(path, text, field_counts >= len(SCHEMAS["gtf"]), _GTF_FORMAT)
        text = text[get_feature_levels(text["feature"]).notna()]
        table, is_valid = _parse_coordinates(text, origin=1)
        check_lines(path, text, is_valid, _GTF_FORMAT)
        yield _parse_attributes(table)


def _parse_attributes(table: pd.DataFrame) -> pd.DataFrame:
    """Add the columns that :func:`keep_outermost_records` needs. Exons are merged first, for speed."""
    table = table.assign(level=get_feature_levels(table["feature"]), is_coding=is_coding_type(table["feature"]))
    table = table.dropna(subset="level")[["chrom", "start", "end", "strand", "level", "is_coding", "attributes"]]
    parent = extract_attribute(table["attributes"], "Parent", "transcript_id", "gene_id", *SYMBOL_KEYS)
    table = merge_exons(table.assign(parent=parent), ["parent"])
    attributes, is_gene, is_exon = table.pop("attributes"), table["level"] == GENE, table["level"] == EXON
    # An exon's ID and Name do not identify its gene.
    record_id, record_name = (extract_attribute(attributes.mask(is_exon, ""), key) for key in ("ID", "Name"))
    parent = table["parent"].mask(is_gene | (table["parent"] == record_id), "")
    first_parent = parent.str.replace(",.*", "", regex=True)
    identifier = coalesce_strings(extract_attribute(attributes, "gene_id"), first_parent, record_id)
    name = coalesce_strings(extract_attribute(attributes, *SYMBOL_KEYS), record_name, identifier)
    is_coding = table["is_coding"] | is_coding_type(extract_attribute(attributes, *BIOTYPE_KEYS))
    return table.assign(name=name, id=identifier, record_id=record_id, parent=parent, is_coding=is_coding)


def _parse_table(source: pd.DataFrame) -> pd.DataFrame:
    columns = {str(title).lower().lstrip("#"): source[title] for title in source.columns}
    table = pd.DataFrame(
        {name: columns[alias] for name, aliases in _ALIASES.items() for alias in aliases[::-1] if alias in columns}
    )
    if not set(_COLUMNS[:3]) <= set(table):
        raise ValueError(
            f"The table needs the columns 'chrom', 'start' and 'end'. It has {format_names(source.columns)}."
        )
    # In a var table these columns may hold a gene's biotype instead.
    types = (columns[title].astype(str) for title in ("feature", "featuretype", "type") if title in columns)
    feature_types = next((column for column in types if column.str.lower().isin(_CHILD_FEATURE_TYPES).any()), None)
    is_gene_model = feature_types is not None or "exon" in table
    if not pd.api.types.is_integer_dtype(source.index):
        index_columns = ["name"] if is_gene_model else ["name", "id"]
        table = table.assign(**{column: source.index for column in index_columns if column not in table})
    # A var table has no coordinates for the genes that a lookup missed.
    table = table.reindex(columns=list(_ALIASES)).assign(feature=feature_types).dropna(subset=_COLUMNS[:3])
    text = table.astype(object).where(table.notna(), "").astype(str).astype(object).reset_index(drop=True)
    text = _drop_summary_rows(text)
    origin = int(_has_one_based_layout(source.columns) and not (parse_integers(text["start"]) == 0).any())
    table, is_valid = _parse_coordinates(text, origin)
    if not is_valid.all():
        raise ValueError(
            f"The table has a row {format_names(text.loc[is_valid.idxmin()].iloc[:4])}. Each needs a chromosome, "
            "a start, an end that is not below it, and + or - as its strand."
        )
    is_exon = table["exon"] != ""
    table["feature"] = coalesce_strings(table["feature"], is_exon.map({True: "exon", False: "transcript"}))
    if table["attributes"].str.contains(_GENE_MODEL_ATTRIBUTE).any():
        return _parse_attributes(table if is_gene_model else table.assign(feature="gene"))
    table["is_coding"] = is_coding_type(table["biotype"]) | is_coding_type(table["feature"])
    if not is_gene_model:
        return table
    parent = table["parent"].mask(table["parent"] == table["record_id"], "")
    return table.assign(level=get_feature_levels(table["feature"]), parent=parent).dropna(subset="level")


def _has_one_based_layout(columns: pd.Index) -> bool:
    """Return whether a table has the columns of a GTF or of a library that counts from 1.

    PyRanges keeps a GTF's column order but converts its coordinates. BED has no feature type before its start.
    """
    if {"Chromosome", "Start", "End"} <= set(columns):
        return False
    names = [str(title).lower().lstrip("#") for title in columns]
    before_start = set(takewhile(lambda name: name not in _ALIASES["start"], names))
    has_gtf_order = names[0] in _ALIASES["chrom"] and before_start & {"source", "feature", "featuretype", "type"}
    return bool(has_gtf_order or set(names) & set(_ONE_BASED_CHROM_ALIASES))
