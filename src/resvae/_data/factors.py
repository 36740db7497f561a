"""Hard labels, soft labels, batches and covariates, each as a matrix of memberships."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

Role = Literal["compared", "within", "batch", "covariate", "sample"]
MAX_NUMERIC_LABELS = 12  # doses and time points are labels; a column with more values is a measurement


@dataclass(frozen=True)
class Factor:
    """One set of labels. A covariate has a single label, whose memberships are its z-scores."""

    name: str
    labels: pd.Index
    memberships: sparse.csr_array
    """Cells by labels. A cell without a label has an empty row."""
    role: Role = "compared"
    soft: bool = False
    value_range: float | None = None
    """For a trend: its maximum minus its minimum."""

    @property
    def labelled(self) -> np.ndarray:
        """A mask of the cells that have a label."""
        return np.diff(self.memberships.indptr) > 0

    @property
    def exclusive(self) -> bool:
        """Whether no cell has more than one label, or a part of one."""
        return bool((self.memberships.data == 1).all() and np.diff(self.memberships.indptr).max(initial=0) <= 1)

    @property
    def codes(self) -> np.ndarray:
        """The index of each cell's strongest label, or -1."""
        codes = np.full(self.memberships.shape[0], -1)
        labelled = self.labelled
        codes[labelled] = (
            self.memberships.indices if self.exclusive else self.memberships[labelled].argmax(axis=1).ravel()
        )
        return codes

    def subset_labels(self, labels: np.ndarray) -> Factor:
        """Return the factor with these of its labels, given as indices or a mask."""
        return replace(self, labels=self.labels[labels], memberships=self.memberships[:, labels])

    def subset_cells(self, cells: np.ndarray) -> Factor:
        """Return the factor with empty rows outside the mask `cells`."""
        return replace(self, memberships=sparse.diags_array(cells.astype(np.float32), format="csr") @ self.memberships)

    def get_strongest_labels(self) -> pd.Categorical:
        """Return each cell's strongest label."""
        return pd.Categorical.from_codes(self.codes, self.labels)


def encode_one_hot(codes: np.ndarray, n_labels: int) -> sparse.csr_array:
    """Return items by labels. A negative code gives an empty row."""
    present = codes >= 0
    indptr = np.concatenate([[0], np.cumsum(present)])
    return sparse.csr_array((np.ones(indptr[-1], np.float32), codes[present], indptr), shape=(len(codes), n_labels))


def normalize_rows(weights: Any) -> sparse.csr_array:
    """Scale each nonempty row of a sparse array to a sum of 1."""
    return sparse.csr_array(weights.multiply(1 / np.maximum(weights.sum(axis=1), 1e-30)[:, None]))


def combine_codes(columns: list[np.ndarray]) -> np.ndarray:
    """Return a code for each combination of non-negative codes, in the order of their first appearance."""
    combined = np.zeros(len(columns[0]), np.int64)
    for codes in columns:
        combined = pd.factorize(combined * (codes.max(initial=0) + 1) + codes)[0]
    return combined


def find_first_indices(codes: np.ndarray) -> np.ndarray:
    """Return the first index of each code, for codes that are numbered in the order of their first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def convert_labels_to_text(column: pd.Series) -> pd.Categorical:
    """Return a column's labels as text, in the order of its categories and without unused ones."""
    values = pd.Categorical(column).remove_unused_categories()
    categories = values.categories
    if pd.api.types.is_float_dtype(categories) and not isinstance(column.dtype, pd.CategoricalDtype):
        if (categories % 1 != 0).any() and len(categories) > MAX_NUMERIC_LABELS:
            raise ValueError(
                f"The column {column.name!r} is continuous. Test it with trend_key={column.name!r}, or make "
                f"stages of it with rv.tl.soft_labels(data, pseudotime={column.name!r}) and pass those as memberships=."
            )
        # Missing values turn a column of whole numbers into floats.
        categories = categories.astype(str).str.removesuffix(".0")
    codes, text = pd.factorize(categories.astype(str))
    return pd.Categorical.from_codes(np.append(codes, -1)[values.codes], text)


def encode_hard_factor(name: str, column: pd.Series, role: Role = "compared") -> Factor:
    """Encode a column with one label per cell. Only a sample may consist of a single row."""
    labels = convert_labels_to_text(column)
    n_labels, n_cells = len(labels.categories), np.count_nonzero(labels.codes >= 0)
    if role != "sample" and n_labels > max(n_cells / 2, 2):
        raise ValueError(
            f"The column {name!r} has {n_labels} distinct values for {n_cells} cells, "
            "like an identifier or a continuous measure. Pass a column of labels that cells share."
        )
    return Factor(name, labels.categories, encode_one_hot(labels.codes, n_labels), role)


def encode_soft_factor(name: str, table: pd.DataFrame) -> Factor:
    """Encode a table of memberships. Values above 1, such as percentages, are divided by the largest."""
    if not table.columns.is_unique:
        raise ValueError(f"The labels in obsm[{name!r}] repeat. Give each column its own name.")
    try:
        values = table.to_numpy(dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The memberships in obsm[{name!r}] must be numbers, one column a label.") from error
    if not np.isfinite(values).all():
        raise ValueError(f"The memberships in obsm[{name!r}] hold NaN or infinity. Use 0 for no membership.")
    if (values < 0).any():
        raise ValueError(f"The memberships in obsm[{name!r}] hold negative values. Use proportions from 0 to 1.")
    return Factor(name, table.columns, sparse.csr_array(values / values.max(initial=1)), soft=True)


def encode_trend_factor(name: str, column: pd.Series) -> Factor:
    """Encode a numeric column as the memberships `1 - t` and `t`, where `t` is the value rescaled to [0, 1].

    The two labels stand for the minimum and the maximum, and their log fold change is the slope times the range.
    """
    try:
        values = pd.to_numeric(column.astype(object)).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"trend_key={name!r} must be numeric: {error}. Pass labels as groupby.") from error
    is_known = np.isfinite(values)
    if not is_known.any() or not (value_range := float(np.ptp(values[is_known]))):
        raise ValueError(f"trend_key={name!r} needs at least two distinct finite values.")
    scaled = (values - values[is_known].min()) / value_range
    memberships = np.where(is_known[:, None], np.column_stack([1 - scaled, scaled]), 0).astype(np.float32)
    labels = pd.Index([f"low {name}", name])
    return Factor(name, labels, sparse.csr_array(memberships), soft=True, value_range=value_range)


def encode_covariate(name: str, column: pd.Series) -> Factor:
    """Encode a numeric column as z-scores."""
    values = column.to_numpy(float, na_value=np.nan)
    is_known = np.isfinite(values)
    memberships = encode_one_hot(np.where(is_known, 0, -1), 1)
    if is_known.any():
        memberships.data[:] = (values[is_known] - values[is_known].mean()) / (values[is_known].std() or 1)
    return Factor(name, pd.Index([name]), memberships, "covariate")
