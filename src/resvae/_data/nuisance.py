"""Reading the columns of `batch_key` as batches or as covariates."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from .factors import MAX_NUMERIC_LABELS, Factor, encode_covariate, encode_hard_factor
from .replicates import is_nested

_BATCH_NAME = re.compile(
    r"(?<![a-z])(?:batch|lane|run|plate|pool|chip|library)(?:[\W_]?(?:id|number|no))?$", re.IGNORECASE
)


def encode_nuisance_factor(
    name: str, column: pd.Series, compared: Sequence[Factor] = (), samples: Factor | None = None
) -> Factor:
    """Encode a column as batches, or as a covariate if it holds floats that are not batch numbers.

    Whole floats are batch numbers if they count up from 0 or 1, or if the column's name says so. A few other whole
    values are batches too, unless they would be confounded with `compared` or nearly identify the `samples`, as the
    ages of donors do.
    """
    if not pd.api.types.is_float_dtype(column.dtype):
        return encode_hard_factor(name, column, "batch")
    values = np.unique(column.dropna().to_numpy(float))
    if len(values) and np.isfinite(values).all() and (values % 1 == 0).all():
        is_numbering = values[0] in (0, 1) and (np.diff(values) == 1).all() and len(values) <= len(column) / 2
        if is_numbering or _BATCH_NAME.search(name):
            return encode_hard_factor(name, column, "batch")
        if len(values) <= min(MAX_NUMERIC_LABELS, len(column) / 2):
            batch = encode_hard_factor(name, column, "batch")
            identifies = samples is not None and len(values) > len(samples.labels) / 2 and is_nested(samples, batch)
            if not identifies and not any(is_nested(batch, factor) for factor in compared):
                return batch
    return encode_covariate(name, column)


def is_absorbed(batch: Factor, compared: Sequence[Factor], samples: Factor | None) -> bool:
    """Return whether each level of `batch` belongs to one sample and determines a compared factor.

    The variance between samples then includes the batch effects, which as regressors would be confounded.
    """
    if samples is None or batch.role != "batch" or not is_nested(batch, samples):
        return False
    return any(is_nested(batch, factor) for factor in compared)
