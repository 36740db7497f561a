"""Gene sets from a GMT file, a dict or a network table, and their membership matrix."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.modalities import as_list
from resvae._messages import format_names, warn

from .gene_names import get_name_variants, match_names
from .text import build_line_error, is_comment, read_lines

logger = logging.getLogger("resvae")

type GeneSets = str | Path | Mapping[Any, Iterable[Any]] | pd.DataFrame
_NETWORK_COLUMNS = (("source", "target"), ("geneset", "genesymbol"))
_WEIGHTED_GENE = re.compile(r"(.+), *([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)")
_GMT_HEADER = re.compile(r"[# ]*(gene)?[ _]?(set|term|pathway)?[ _]?(name|id)?\tdesc(ription)?", re.IGNORECASE)
_GMT_FORMAT = "A GMT line is a name, a description and genes, separated by tabs."


def read_gene_sets(source: GeneSets) -> dict[str, list[str]]:
    """Return each set's distinct genes as strings."""
    if isinstance(source, pd.DataFrame):
        source = _split_network(source)
    elif isinstance(source, str | Path):
        source = _read_gmt(source)
    elif not isinstance(source, Mapping):
        raise TypeError(f"gene_sets must be a GMT file, a dict or a table, not {type(source).__name__}.")
    sets = {str(term): list(dict.fromkeys(_strip_weights(_format_genes(genes)))) for term, genes in source.items()}
    if not any(sets.values()):
        raise ValueError(f"gene_sets holds no genes. {_GMT_FORMAT}")
    return sets


def _format_genes(genes: Any) -> list[str]:
    present = (gene for gene in as_list(genes) if isinstance(gene, str) or pd.notna(gene))
    # Missing values turn a column of Entrez numbers into floats.
    return [f"{gene:.0f}" if isinstance(gene, float) else str(gene) for gene in present]


def _strip_weights(genes: list[str]) -> list[str]:
    """Remove the weight from Enrichr's `gene,weight`. An integer may be part of a name, unless all genes have one."""
    matches = [_WEIGHTED_GENE.fullmatch(gene) if "," in gene else None for gene in genes]
    all_weighted = all(matches)
    return [
        match[1].rstrip() if match and (all_weighted or not match[2].isdecimal()) else gene
        for gene, match in zip(genes, matches, strict=True)
    ]


def _split_network(table: pd.DataFrame) -> dict[Any, Any]:
    for term, gene in _NETWORK_COLUMNS:
        if term in table and gene in table:
            return dict(iter(table.groupby(term, observed=True, sort=False)[gene]))
    raise ValueError(
        f"A table of gene sets needs the columns 'source' and 'target'. It has {format_names(table.columns)}."
    )


def _read_gmt(path: str | Path) -> dict[Any, Any]:
    """Read every line that has genes as a set, whatever its name. Titles, comments and totals have none."""
    sets: dict[str, list[str]] = {}
    duplicates, skipped = [], []
    for number, line in read_lines(path, keep_comments=True):
        fields = [field.strip().strip('"').strip() for field in line.split("\t")]
        name, genes = fields[0], [gene for gene in fields[2:] if gene]
        if (genes and not name) or (sets and len(fields) == 1 and not is_comment(line)):
            raise build_line_error(path, number, line, _GMT_FORMAT)
        if genes and (sets or not _GMT_HEADER.fullmatch("\t".join(fields[:2]))):
            duplicates += [name] * (name in sets)
            sets.setdefault(name, []).extend(genes)
        elif not is_comment(line):
            skipped.append((number, line))
    if skipped and not sets:
        raise build_line_error(path, *skipped[0], _GMT_FORMAT)
    if skipped:
        lines = format_names((line.strip()[:40] for _, line in skipped), 3)
        logger.warning("These lines of %s have no genes and are skipped: %s.", Path(path).name, lines)
    if duplicates:
        warn(f"These sets are in {Path(path).name} more than once, and are merged: {format_names(duplicates, 5)}.")
    return sets


def match_gene_sets(
    sets: Mapping[str, list[str]], variants: Sequence[pd.Index], *, ignore_case: bool, source: str
) -> tuple[pd.DataFrame, pd.Index]:
    """Return a row of `term` (an index) and `key` for each gene of each set, and the best matching of `variants`."""
    genes = pd.Index([gene for genes in sets.values() for gene in genes], dtype=object)
    set_keys, keys = match_names(
        get_name_variants(genes), variants, ignore_case=ignore_case, sources=("the gene sets", source)
    )
    term = np.repeat(np.arange(len(sets)), [len(genes) for genes in sets.values()])
    return pd.DataFrame({"key": set_keys, "term": term}), keys


def build_membership_mask(
    terms: list[str], entries: pd.DataFrame, keys: pd.Index, *, source: str, min_size: int, max_size: int | None
) -> tuple[pd.Index, sparse.csr_array]:
    """Return the terms within the size limits, and a mask of those by `keys`, from :func:`match_gene_sets`."""
    pairs = entries.merge(pd.DataFrame({"key": keys}).reset_index())
    members = build_pair_mask(pairs["term"], pairs["index"], (len(terms), len(keys)))
    sizes = np.diff(members.indptr)
    keep = (sizes >= max(min_size, 1)) & (sizes <= (np.inf if max_size is None else max_size))
    if not keep.any():
        raise ValueError(
            f"No set passes min_size={min_size} and max_size={max_size}: they have {sizes.min()} to {sizes.max()} "
            f"genes in {source}. Change these limits."
        )
    if not keep.all():
        logger.warning("%d of %d sets are outside min_size and max_size and are not tested.", (~keep).sum(), len(keep))
    return pd.Index(terms)[keep], members[keep]


def build_pair_mask(rows: Any, columns: Any, shape: tuple[int, int]) -> sparse.csr_array:
    """Return a sparse mask that is true at these indices, which may repeat."""
    return sparse.csr_array((np.ones(len(rows), bool), (np.asarray(rows), np.asarray(columns))), shape=shape)
