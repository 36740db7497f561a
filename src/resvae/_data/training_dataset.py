"""The cells that a VAE trains on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from resvae._config import Config

from .covariate_patterns import enumerate_within_groups

_BATCH_SIZE_RANGE = (48, 256)


@dataclass(frozen=True)
class TrainingDataset:
    """Counts, library sizes and memberships of some cells. Paired modalities stand side by side in the features."""

    counts: np.ndarray | sparse.csr_array
    library_sizes: np.ndarray
    """Cells by libraries. A library is a modality or a feature type, and has size 0 in a cell that lacks it."""
    library_of_feature: np.ndarray
    input_features: np.ndarray
    """The indices of the features that the encoder reads."""
    memberships: sparse.csr_array
    """The design matrix: cells by labels, and then by batches and covariates."""
    label_count: int
    """How many columns of `memberships` are labels."""
    design_row: np.ndarray
    """Cells with the same code have the same memberships, or nearly so."""
    precision_weights: np.ndarray
    """Each cell's weight in a mean proportion."""
    sample_weights: np.ndarray
    """Each cell's factor on that weight, which makes a large sample count as one replicate."""
    median_detected_counts: np.ndarray
    """For each feature: how many features a typical cell has in its modality. It scales the pseudocount."""

    @property
    def n_cells(self) -> int:
        """The number of rows."""
        return self.counts.shape[0]

    @property
    def n_features(self) -> int:
        """The number of features that the decoder predicts."""
        return self.counts.shape[1]

    @property
    def n_labels(self) -> int:
        """The number of labels, batches and covariates."""
        return self.memberships.shape[1]

    def get_batch_size(self, config: Config) -> int:
        """Return the number of cells in a minibatch."""
        return config.batch_size or int(np.clip(self.label_count, *_BATCH_SIZE_RANGE))

    def get_step_count(self, config: Config, training_cell_count: int) -> int:
        """Return the number of minibatches in an epoch."""
        return config.steps_per_epoch or -(-training_cell_count // self.get_batch_size(config))

    def compute_draw_probabilities(self, is_training: np.ndarray) -> np.ndarray:
        """Return how often to draw each cell. The largest label is drawn at most twice as often as the median one."""
        labels, weights = self.memberships[:, : self.label_count], self.sample_weights * is_training
        sizes = is_training @ labels
        frequencies = sizes / np.maximum(sizes + np.median(sizes), 1e-30)
        probabilities = weights * (labels @ (frequencies / np.maximum(weights @ labels, 1e-30)))
        return probabilities / probabilities.sum()


def sample_stratified(strata: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the ascending indices of at most `max_count` items, equally many from each stratum that has enough."""
    if len(strata) <= max_count:
        return np.arange(len(strata))
    priority = enumerate_within_groups(strata, rng) + rng.random(len(strata))
    return np.sort(np.argpartition(priority, max_count)[:max_count])
