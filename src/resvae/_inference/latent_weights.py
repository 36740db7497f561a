"""How much a cell counts in its label's profile, given its latent value."""

from __future__ import annotations

import numpy as np
import pandas as pd

_MAX_THRESHOLD = 0.9  # of the prior's mean; a label whose cells hardly vary still loses none above this
_DEVIATION_COUNT = 2  # with the other constants, tuned on swapped labels in three data sets
_RAMP_WIDTH = 0.2
_MIN_WEIGHT = 0.002  # so that a mean is defined even if all of its cells are doubted


def compute_latent_weights(latent_values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a weight from near 0 to 1 for each of one member's cells.

    `latent_values` are relative to the prior's mean. A cell has full weight unless its value is an outlier below its
    label's median. The scale comes from the upper half of the label's values, which wrong labels do not widen. So a
    label whose cells vary widely, as shallow ones do, keeps nearly all of them.
    """
    median, upper = (
        pd.Series(latent_values).groupby(labels).quantile(np.array([0.5, 0.84])).unstack().loc[labels].to_numpy().T
    )
    threshold = np.minimum(median - _DEVIATION_COUNT * (upper - median), _MAX_THRESHOLD)
    return np.clip(1 + (latent_values - threshold) / _RAMP_WIDTH, _MIN_WEIGHT, 1).astype(np.float32)
