"""The choice of the column of biological replicates. docs/studies.md states the rule."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from scipy import sparse

from resvae._messages import format_names

from .factors import Factor, encode_hard_factor
from .modalities import Data, get_modalities, get_obs_column

logger = logging.getLogger("resvae")

MIN_REPLICATE_CELLS = 10  # as in muscat (Crowell et al. 2020)
_MAX_STRAY_FRACTION = 0.1  # of the cells of a sample's largest label
_MAX_SINGLE_ROW_SAMPLES = 1000  # a column with a distinct value in more rows than this identifies cells

# The column names that CELLxGENE, Seurat, demultiplexing tools and their users choose, in order of preference.
_NAME_PATTERNS = tuple(
    re.compile(rf"(?:{stems})s?(?:[\W_]?(?:ids?|uuid|name|number|num|no|code|label))?", re.IGNORECASE)
    for stems in (
        "donor|patient|subject|individual|ind|participant|mouse|animal",
        "(?:bio)?sample|specimen",
        r"(?:bio(?:logical)?[\W_]?)?rep(?:licate)?",
        r"orig[\W_]?ident",
    )
)


def choose_samples(
    data: Data, modality: str | None, sample_key: str | None, factors: Sequence[Factor]
) -> Factor | None:
    """Return the biological replicates that `sample_key` names, or that `"auto"` finds."""
    if sample_key is None:
        return None
    modeled = [factor.name for factor in factors if factor.role in ("compared", "within")]
    if sample_key != "auto":
        if sample_key in modeled:
            raise ValueError(
                f"sample_key={sample_key!r} cannot hold both the labels and their replicates. Name another column."
            )
        return encode_hard_factor(sample_key, get_obs_column(data, modality, sample_key), "sample")

    compared = [factor for factor in factors if factor.role == "compared"]
    donors, *other_tiers = ([*_read_candidates(data, modality, pattern, modeled)] for pattern in _NAME_PATTERNS)
    if any(pattern.fullmatch(factor.name) for factor in compared for pattern in _NAME_PATTERNS):
        # The samples themselves are compared, so a label with one donor is no fault of the design.
        donors = [column for column in donors if has_replicates(column, compared)]
    samples, replicates, libraries = (
        [column for column in tier if has_replicates(column, compared)] for tier in other_tiers
    )
    batches = [
        batch
        for batch in factors
        if batch.role == "batch" and has_replicates(batch, compared) and any(is_nested(batch, f) for f in compared)
    ]
    if not (candidates := donors or samples + replicates or libraries or batches):
        if unreplicated := [column.name for tier in other_tiers for column in tier]:
            logger.warning(
                "No label has two levels of %s, so cells are tested. The result may not hold in other samples.",
                format_names(unreplicated),
            )
        return None
    # Several samples of one donor are not independent, so a column that groups the levels of another replaces it.
    chosen, *others = candidates
    for other in others:
        if len(other.labels) < len(chosen.labels) and is_nested(chosen, other):
            chosen = other
    logger.warning(
        "The %d levels of %r are tested as replicates. Pass sample_key=None to take the cells as independent.",
        len(chosen.labels),
        chosen.name,
    )
    return chosen


def has_replicates(samples: Factor, factors: Sequence[Factor]) -> bool:
    """Return whether each of `factors` has a label with two samples or more."""
    return all(_find_labels_of_samples(samples, factor).sum(axis=0).max() > 1 for factor in factors)


def is_nested(inner: Factor, outer: Factor) -> bool:
    """Return whether `outer` is constant within each level of `inner`, apart from stray cells."""
    if outer.exclusive:
        return bool(_find_labels_of_samples(inner, outer).sum(axis=1).max(initial=0) <= 1)
    sizes = outer.labelled.astype(float)
    return compute_between_fraction(inner.memberships, outer.memberships, sizes) >= 1 - _MAX_STRAY_FRACTION


def compute_between_fraction(samples: sparse.csr_array, memberships: sparse.csr_array, sizes: np.ndarray) -> float:
    """Return the fraction of the variance of `memberships` that is between `samples`. `sizes` weights the rows."""
    sizes = sizes * samples.sum(axis=1)
    by_sample, correction = (
        samples.T @ memberships.multiply(sizes[:, None]),
        np.sum((sizes @ memberships) ** 2) / sizes.sum(),
    )
    between = np.sum(by_sample.power(2).sum(axis=1) / np.maximum(sizes @ samples, 1e-30)) - correction
    return float(between / max(np.sum(sizes @ memberships.power(2)) - correction, 1e-30))


def is_aggregated(row_counts: np.ndarray) -> bool:
    """Return whether the rows of the matrix are pseudobulks, given their number in each sample and label."""
    return bool(row_counts.max(initial=0) < MIN_REPLICATE_CELLS)


def count_cells(samples: Factor, factor: Factor) -> np.ndarray:
    """Return samples by labels: the summed memberships."""
    return (samples.memberships.T @ factor.memberships).toarray()


def find_stray_entries(cell_counts: np.ndarray) -> np.ndarray:
    """Mask the entries of a table of samples by labels that are mislabeled or misassigned cells.

    Such an entry is a small minority of its sample, while most cells of its label form samples of their own. A rare
    cell type has no stray entries, since it is a minority in every sample.
    """
    is_minor = cell_counts < _MAX_STRAY_FRACTION * cell_counts.max(axis=1, keepdims=True)
    is_sole_label = ~is_minor & (np.count_nonzero(~is_minor, axis=1) == 1)[:, None]
    return is_minor & (np.sum(cell_counts * is_sole_label, axis=0) > cell_counts.sum(axis=0) / 2)


def _find_labels_of_samples(samples: Factor, factor: Factor) -> np.ndarray:
    cell_counts = count_cells(samples, factor)
    return (cell_counts > 0) & ~find_stray_entries(cell_counts) & ~_find_stray_samples(samples)[:, None]


def _find_stray_samples(samples: Factor) -> np.ndarray:
    sizes = samples.memberships.sum(axis=0)
    return sizes < min(MIN_REPLICATE_CELLS, _MAX_STRAY_FRACTION * sizes.max(initial=0))


def _read_candidates(
    data: Data, modality: str | None, pattern: re.Pattern[str], excluded: Sequence[str]
) -> Iterator[Factor]:
    """Yield the columns whose name matches `pattern`, if they have several levels and cover most cells."""
    holders = data, *get_modalities(data).values()
    for name in dict.fromkeys(str(column).rpartition(":")[2] for holder in holders for column in holder.obs.columns):
        if pattern.fullmatch(name) and name not in excluded:
            with suppress(ValueError):  # a measurement, or a column that several other modalities have
                column = encode_hard_factor(name, get_obs_column(data, modality, name), "sample")
                identifies_cells = len(column.labels) > max(column.labelled.sum() / 2, _MAX_SINGLE_ROW_SAMPLES)
                level_count = np.count_nonzero(~_find_stray_samples(column))
                if level_count > 1 and column.labelled.mean() >= 0.5 and not identifies_cells:
                    yield column
