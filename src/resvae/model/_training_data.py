"""What a single model trains on, and which of its cells train, validate and test."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from resvae._config import Config
from resvae._data.covariate_patterns import CovariatePatterns, enumerate_within_groups
from resvae._data.design import Design
from resvae._data.label_combinations import LabelCombinations
from resvae._data.matrix import Matrix
from resvae._data.pairing import PairedCells
from resvae._data.preparation import PreparedData, prepare_data
from resvae._data.training_dataset import TrainingDataset
from resvae._inference.contrasts import build_default_specs, check_estimable
from resvae._inference.fit import compute_pseudocount
from resvae._inference.linear_fit import LinearEstimator
from resvae._inference.training_cells import CellSample, build_training_dataset, select_informative_features
from resvae._threads import get_thread_count


@dataclass(frozen=True)
class TrainingData:
    """All usable cells and detected features. The factors stand end to end, with their labels in the user's order."""

    prepared: PreparedData
    dataset: TrainingDataset

    @classmethod
    def read(cls, matrix: Matrix, design: Design, config: Config) -> TrainingData:
        """Validate the design and read the matrix."""

        def validate(_: Design, combinations: LabelCombinations, patterns: CovariatePatterns) -> None:
            check_estimable(build_default_specs(combinations, None, None), combinations, patterns, None)

        n_threads = get_thread_count(None)
        data = prepare_data(
            matrix, design, max_crossed=0, pseudobulks_per_label=2, validate=validate, n_threads=n_threads
        )
        estimator, paired, input_features = LinearEstimator(data), PairedCells.from_modality(data), None
        if config.is_log_linear_count_model:
            pseudocount = compute_pseudocount(config, data.counts.median_detected_count)
            input_features = select_informative_features(
                estimator, config.max_features, pseudocount, with_variable=bool(config.free_dim_count)
            )
        memberships = [factor.memberships[data.design.cells] for factor in data.design.factors]
        paired = replace(paired, memberships=sparse.hstack(memberships, format="csr"))
        sample = CellSample.read(matrix, estimator, paired.cell_indices[0], n_threads)
        return cls(data, build_training_dataset([estimator], paired, [sample], None, input_features))

    @property
    def labels(self) -> dict[str, list[str]]:
        """The model's labels by factor, batches and covariates included."""
        return {factor.name: factor.labels.tolist() for factor in self.prepared.design.factors}

    def split_cells(self, train_size: float, validation_size: float | None, seed: int) -> list[np.ndarray]:
        """Mask the cells that train, validate and test. Sizes round as in scvi-tools, and hold within each label."""
        if not 0 < train_size <= 1:
            raise ValueError(f"train_size must be above 0 and at most 1, not {train_size!r}.")
        if validation_size is not None and not 0 <= validation_size <= round(1 - train_size, 9):
            raise ValueError(f"validation_size must be from 0 to 1 - train_size, not {validation_size!r}.")
        rows, rng = self.dataset.design_row, np.random.default_rng(seed)
        indices, sizes = enumerate_within_groups(rows, rng), np.bincount(rows)
        # Each design row's first cell comes before all others, so that every label trains.
        ranks = np.argsort(np.argsort((indices + rng.random(len(sizes))[rows]) / sizes[rows] - (indices == 0)))
        train_end = math.ceil(round(train_size * len(rows), 9))
        test_start = len(rows) if validation_size is None else train_end + int(round(validation_size * len(rows), 9))
        return [ranks < train_end, (train_end <= ranks) & (ranks < test_start), test_start <= ranks]

    def get_obs_indices(self, is_chosen: np.ndarray) -> np.ndarray:
        """Return the indices in the AnnData of the usable cells in a mask."""
        return np.flatnonzero(self.prepared.design.cells)[is_chosen]
