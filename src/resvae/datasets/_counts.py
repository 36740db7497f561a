"""Functions that the simulators share."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse


def draw_negative_binomial(means: np.ndarray, dispersion: float, rng: np.random.Generator) -> sparse.csr_matrix:
    """Draw counts whose variance is `mean + dispersion * mean**2`."""
    return sparse.csr_matrix(rng.poisson(rng.gamma(1 / dispersion, means * dispersion)), dtype=np.float32)


def generate_names(prefix: str, count: int) -> pd.Index:
    """Return names such as `cell007`, zero-padded so that they sort numerically."""
    return pd.Index([f"{prefix}{index:0{len(str(count - 1))}d}" for index in range(count)])
