"""Attributes of GTF and GFF3 records, and the reduction of a gene model to the records that locate its start."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

import pandas as pd

GENE, TRANSCRIPT, EXON = range(3)
# GFF3 also has ncRNA_gene, pseudogene, mRNA, lnc_RNA, primary_transcript and so on.
_LEVEL_PATTERNS = {GENE: ".*gene", TRANSCRIPT: ".*(transcript|rna)", EXON: ".*exon|cds"}
# In order of precedence: GENCODE and Ensembl, FlyBase, Cufflinks, old Ensembl GFF3, RefSeq, WormBase.
SYMBOL_KEYS = ("gene_name", "gene_symbol", "gene_short_name", "external_name", "gene", "symbol", "locus")
BIOTYPE_KEYS = ("gene_type", "gene_biotype", "biotype", "transcript_type", "transcript_biotype")
# Biotypes and feature types. Immunoglobulin and T cell receptor segments code for protein under their own biotypes.
_CODING_TYPE = r"protein.coding(.gene)?|(IG|TR)_[CDJV]_gene|[CDJV]_(region|segment)|mRNA|CDS"
# GTF quotes a value. GFF3 escapes a semicolon, but some files leave those of names such as ABC3;1 unescaped.
_VALUE = r'(?:=\s*"?([^;"]*(?:;\d[^;=]*(?=;|$))*)|\s"([^"]*)"|\s([^;]*))'
_GTF_GENE = re.compile(r'\tgene\t.*?\b(gene_id "[^"]+")')
_TRANSCRIPT = re.compile(r'(?:\ttranscript|RNA)\t.*?\b(?:ID=([^;]+)|(transcript_id "[^"]+"))')


def get_feature_levels(feature_types: pd.Series) -> pd.Series:
    """Map feature types to `GENE`, `TRANSCRIPT` or `EXON`. Any other type gives NaN."""
    levels = {
        feature_type: level
        for feature_type in feature_types.unique()
        for level, pattern in _LEVEL_PATTERNS.items()
        if re.fullmatch(pattern, feature_type.strip(), re.IGNORECASE)
    }
    return feature_types.map(levels).astype(float)


def is_coding_type(types: pd.Series) -> pd.Series:
    """Mask the biotypes and feature types that imply a protein-coding gene."""
    return types.isin([name for name in types.unique() if re.fullmatch(_CODING_TYPE, name.strip(), re.IGNORECASE)])


def extract_attribute(attributes: pd.Series, *keys: str) -> pd.Series:
    """Return the value of the first of `keys` that each record has, or an empty string.

    bioframe's attribute parser splits a quoted value at its semicolon.
    """
    values = pd.Series("", attributes.index, dtype=object)
    for key in keys:
        # A lookbehind after the literal key is many times faster than an anchor before it.
        search = re.compile(rf"{key}(?:(?<![^;]{key})|(?<=[;\"\s]\s{key})|(?<=^\s{key}))\s*?{_VALUE}").search
        is_missing = values == ""
        matches = map(search, attributes[is_missing])
        found = [(unquote(match[1]) if match[1] else match[2] or match[3] or "") if match else "" for match in matches]
        values[is_missing] = [value.strip() for value in found]
    return values


def coalesce_strings(strings: pd.Series, *fallbacks: pd.Series) -> pd.Series:
    """Return the first non-empty string of each row."""
    for fallback in fallbacks:
        strings = strings.mask(strings == "", fallback)
    return strings


def skip_child_records(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Skip the records that follow their GTF gene, and the exons that follow their transcript.

    :func:`keep_outermost_records` would drop these, and they are nine tenths of a file. A parent's first CDS is kept,
    because it shows that the gene is protein-coding.
    """
    gene_tag = transcript_tag = "\n"
    has_cds = False
    for number, line in lines:
        if "\tgene\t" in line:
            gene_tag, has_cds = match[1] if (match := _GTF_GENE.search(line)) else gene_tag, False
        elif not has_cds and "\tCDS\t" in line:
            has_cds = True
        elif gene_tag in line or (("\texon\t" in line or "\tCDS\t" in line) and transcript_tag in line + ";"):
            continue
        elif match := _TRANSCRIPT.search(line):
            transcript_tag, has_cds = match[2] or f"Parent={match[1]};", False
        yield number, line


def merge_exons(records: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Replace the exons that agree in the columns `by` with one record that spans them."""
    is_exon, keys = records["level"] == EXON, ["chrom", "strand", *by]
    reducers = dict.fromkeys(records.columns.difference(keys), "first")
    reducers |= {"start": "min", "end": "max", "is_coding": "max"}
    merged = records[is_exon].groupby(keys, as_index=False, sort=False).agg(reducers)
    return pd.concat([records[~is_exon], merged], ignore_index=True)


def keep_outermost_records(records: pd.DataFrame) -> pd.DataFrame:
    """Keep each gene's record or, if it has none, its transcripts or, failing those, the spans of their exons.

    `id` and `name` are the gene's, `record_id` is the record's own identifier, and `parent` is its parent's.
    A gene is protein-coding if any of its records is.
    """
    # An exon of GFF3 lists all the transcripts that contain it.
    records = records.assign(parent=records["parent"].str.split(",")).explode("parent", ignore_index=True)
    has_parent = (records["level"] > GENE) & (records["parent"] != "")
    is_child = has_parent & records["parent"].isin(records["record_id"])
    gene, is_coding = coalesce_strings(records["id"], records["name"]), records["is_coding"]
    for level in (TRANSCRIPT, EXON):
        ancestors = records[records["level"] < level]
        is_child |= (records["level"] == level) & gene.isin(pd.concat([ancestors["id"], ancestors["name"]]))
        is_coding = is_coding | records["record_id"].isin(records["parent"][is_coding & has_parent])
    records = records.assign(parent=coalesce_strings(records["parent"], gene), is_coding=gene.isin(gene[is_coding]))
    return merge_exons(records[~is_child], ["id", "parent"])
