"""The statistics and starting weights that a module takes from its training cells."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from resvae._data.factors import encode_one_hot
from resvae._data.training_dataset import TrainingDataset, sample_stratified
from resvae._stats.linear_model import to_dense

from ._module import ResVAEModule

_RIDGE = 1e-4  # of the diagonal, for batches that the labels already span
_DISPERSION_RANGE = (0.01, 100)
_MAX_SAMPLED_VALUES = 3_000_000  # for the input's statistics and principal components
_INPUT_NORM = 3.5  # of a typical cell's input; it sets how fast the encoder learns relative to the decoder
_START_SMOOTHING = 0.1  # of a feature's mean or of the pseudocount, whichever is less; it keeps the logs finite
_START_LOG_VARIANCE_RATIO = -2.0  # posterior over prior
_DEEP_START_SHRINKAGE = 10  # times the offset, which would otherwise amplify the random weights
_POWER_ITERATIONS = 5


class LinearStart:
    """The linear estimator on a dataset: each feature's log mean proportion, regressed on the design matrix."""

    def __init__(self, dataset: TrainingDataset) -> None:
        self.dataset, rows = dataset, dataset.design_row
        self.cells_by_row = encode_one_hot(rows, rows.max() + 1).T.tocsr()
        row_sizes = np.maximum(np.bincount(rows), 1)
        self.design = sparse.csr_array(sparse.diags_array(1 / row_sizes) @ self.cells_by_row @ dataset.memberships)
        self.libraries = [
            (features, dataset.counts if features.all() else dataset.counts[:, features], sizes)
            for code, sizes in enumerate(dataset.library_sizes.T)
            if (features := dataset.library_of_feature == code).any()
        ]

    def _average_rows(self, counts: Any, sizes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each design row's weighted mean proportions, and its total weight."""
        rows, weights = self.dataset.design_row, weights * (sizes > 0)
        totals = np.bincount(rows, weights)
        pooling = self.cells_by_row.multiply(weights / np.maximum(totals[rows] * sizes, 1e-30)).tocsr()
        pooling.eliminate_zeros()
        return to_dense(pooling.astype(np.float32) @ counts), totals

    def estimate_inverse_dispersion(self) -> np.ndarray:
        """Return each feature's negative binomial `theta` around its design rows' means, by the method of moments."""
        dispersion = np.empty(self.dataset.n_features, np.float32)
        for features, counts, sizes in self.libraries:
            means, squared_sizes = self._average_rows(counts, sizes, np.square(sizes, dtype=float))
            squared_means = squared_sizes @ np.square(means)
            excess = (counts * counts).sum(axis=0, dtype=float) - squared_means - counts.sum(axis=0, dtype=float)
            dispersion[features] = excess / np.maximum(squared_means, 1e-30)
        return 1 / dispersion.clip(*_DISPERSION_RANGE)

    def fit(self, is_training: np.ndarray, pseudocounts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the intercept and the coefficients.

        The intercept is the log of the labels' mean profile, so that a latent value of 0 decodes to no label at all.
        """
        dataset = self.dataset
        intercept = np.empty(dataset.n_features, np.float32)
        coefficients = np.empty((dataset.n_labels, dataset.n_features), np.float32)
        weights = dataset.precision_weights * dataset.sample_weights * is_training
        frequencies = np.bincount(dataset.design_row, dataset.compute_draw_probabilities(is_training))
        for features, counts, sizes in self.libraries:
            means, totals = self._average_rows(counts, sizes, weights)
            background = (frequencies @ means) / max(frequencies[totals > 0].sum(), 1e-30)
            smoothing = _START_SMOOTHING * np.minimum(background, pseudocounts[features]) + 1e-9
            intercept[features] = np.log(background + smoothing)
            targets = np.log(means + smoothing) - intercept[features]
            coefficients[:, features] = RidgeSolver(self.design, totals).solve(targets)
        return intercept, coefficients


class RidgeSolver:
    """Weighted least squares on a sparse design. A column without weight gets the coefficient 0."""

    def __init__(self, design: sparse.csr_array, weights: np.ndarray) -> None:
        self.weighted = sparse.csr_array(design.T.multiply(weights))
        gram = self.weighted @ design
        self.factors = splu(sparse.csc_array(gram + sparse.diags_array(_RIDGE * gram.diagonal() + 1e-12), dtype=float))

    def solve(self, targets: np.ndarray) -> np.ndarray:
        """Return columns of the design by columns of `targets`."""
        return self.factors.solve(np.asarray(self.weighted @ targets, float)).astype(np.float32)


@torch.no_grad()
def initialize_module(
    module: ResVAEModule, dataset: TrainingDataset, is_training: np.ndarray, pseudocounts: np.ndarray
) -> None:
    """Set the input's scaling, the dispersions and each member's start. The arrays have a row for each member."""
    config = module.config
    if not (config.scale_input or config.init_from_mean or config.loss == "nb"):
        return
    cell_count = max(_MAX_SAMPLED_VALUES // len(dataset.input_features), 10 * dataset.n_labels)
    cells = sample_stratified(dataset.design_row, cell_count, np.random.default_rng(0))
    counts = dataset.counts[cells]
    counts = counts if len(dataset.input_features) == dataset.n_features else counts[:, dataset.input_features]
    inputs = module.transform_counts(torch.tensor(to_dense(counts)))
    if config.scale_input:
        _standardize_input(module, inputs)
    start = LinearStart(dataset)
    if config.loss == "nb":
        module.inverse_dispersion.copy_(torch.from_numpy(start.estimate_inverse_dispersion()))
        inputs = (inputs - module.input_center) * module.input_scale
        weights = abs(dataset.memberships[cells]).T
        module.input_label_means.copy_(
            torch.from_numpy(weights @ inputs.numpy() / np.maximum(weights.sum(axis=1), 1e-30)[:, None])
        )
    if module.residual_dim_count:
        _initialize_free_dims(module, inputs, dataset.memberships[cells], is_training[:, cells])
    if not (config.init_from_mean or config.loss == "nb"):
        return

    head, output = module.encoder[-1], module.decoder[-1]
    # With a free intercept, a label's dimension would turn to whatever varies most among its cells.
    output.bias.requires_grad_(not config.is_log_linear_count_model)
    head.bias[..., : module.masked_dim_count] = config.latent_offset
    head.bias[..., module.masked_dim_count :] = 2 * np.log(config.latent_scale) + _START_LOG_VARIANCE_RATIO
    if config.init_from_mean:
        head.weight.zero_()
        output.weight /= max(config.latent_offset, 1) * _DEEP_START_SHRINKAGE
    for member, (mask, pseudocount) in enumerate(zip(is_training, pseudocounts, strict=True)):
        intercept, coefficients = start.fit(mask, pseudocount)
        output.bias[member] = torch.from_numpy(intercept)
        if config.is_log_linear_count_model and config.init_from_mean:
            typical_input = config.latent_offset * (1 - config.label_smoothing) * config.dims_per_label
            weights = torch.from_numpy(coefficients / typical_input)
            output.weight[member] = weights.repeat_interleave(config.dims_per_label, dim=0)


def _standardize_input(module: ResVAEModule, inputs: Tensor) -> None:
    """Divide by the Poisson standard deviation, so that features that vary more than counts do keep more weight."""
    module.input_center.copy_(inputs.mean(0))
    deviations, sizes = inputs - module.input_center, module.input_center.abs()
    scale = (sizes + _START_SMOOTHING * sizes.mean()).rsqrt()
    module.input_scale.copy_(scale * _INPUT_NORM / (deviations * scale).norm(dim=1).mean().clamp_min(1e-12))


def _initialize_free_dims(
    module: ResVAEModule, inputs: Tensor, memberships: sparse.csr_array, is_training: np.ndarray
) -> None:
    """Start each member's free dimensions at the principal components of what its cells' labels leave unexplained."""
    config, encoder, dim_count = module.config, module.free_encoder, module.residual_dim_count
    assert encoder.bias is not None
    effects = RidgeSolver(memberships, np.ones(len(inputs))).solve(inputs.numpy())
    module.input_label_effects.copy_(torch.from_numpy(effects))
    encoder.bias[..., dim_count:] = 2 * np.log(config.latent_scale) + _START_LOG_VARIANCE_RATIO
    if not config.init_from_mean:
        return
    residuals = inputs - torch.from_numpy(np.asarray(memberships @ effects, np.float32))
    rank = min(dim_count, inputs.shape[1])
    for weight, mask in zip(encoder.weight, is_training, strict=True):
        own, components = residuals[torch.from_numpy(mask)], weight[:rank].T
        for _ in range(_POWER_ITERATIONS):
            components = torch.linalg.qr(own.T @ (own @ components)).Q
        deviations = (own @ components).square().mean(0).sqrt()
        weight.zero_()[:rank] = (
            components * config.latent_scale / deviations.clamp_min(deviations.max() / 10 + 1e-12)
        ).T
    module.free_decoder.weight.zero_()
