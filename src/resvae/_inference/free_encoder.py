"""Each member's free latent values, from the stored weights of its encoder and without torch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from resvae._data.factors import encode_one_hot


@dataclass(frozen=True)
class FreeEncoder:
    """One modality's part of a linear encoder. The parts of the paired modalities add up."""

    features: np.ndarray
    """The indices, among the detected features, of those that it reads."""
    library_of_feature: np.ndarray
    weights: np.ndarray
    """Members by those features by free dimensions."""
    takes_roots: bool

    def encode(self, counts: sparse.csr_array) -> np.ndarray:
        """Return members by cells by dimensions, for cells by `features`.

        The values still include an effect of each label, batch and covariate, which a regression on those removes.
        """
        values = np.sqrt(counts.toarray()) if self.takes_roots else counts.toarray()
        sums = values @ encode_one_hot(self.library_of_feature, self.library_of_feature.max() + 1)
        return (values / np.maximum(sums, 1e-30)[:, self.library_of_feature]).astype(np.float32) @ self.weights
