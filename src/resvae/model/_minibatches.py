"""Each member's stream of minibatches, gathered on the device that trains."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from resvae._config import Config
from resvae._data.training_dataset import TrainingDataset

from ._devices import get_free_bytes
from ._module import COUNTS_KEY, INPUTS_KEY, LABEL_INDEX_KEY, LABEL_WEIGHT_KEY, LIBRARY_KEY, WEIGHTS_KEY, ResVAEModule

_EVALUATION_BATCH_SIZE = 128  # large enough for efficient products, and small enough for the cache
_MAX_GPU_MEMORY_FRACTION = 0.25  # for dense counts; larger ones are sent a minibatch at a time


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a tensor on a device. torch refuses to wrap the read-only arrays that workers receive."""
    return torch.from_numpy(np.require(array, requirements="W")).to(device)


def pad_memberships(memberships: sparse.csr_array, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each row's labels in ascending order and its memberships of them, padded with zeros."""
    memberships = memberships.sorted_indices()
    lengths = np.diff(memberships.indptr)
    is_filled = np.arange(lengths.max()) < lengths[:, None]
    index, weight = np.zeros(is_filled.shape, np.int64), np.zeros(is_filled.shape, np.float32)
    index[is_filled], weight[is_filled] = memberships.indices, memberships.data
    return to_device(index, device), to_device(weight, device)


class DeviceDataset:
    """A dataset as tensors. On a GPU the counts are dense if they fit, so that a step never waits for the host."""

    def __init__(self, dataset: TrainingDataset, device: torch.device) -> None:
        self.dataset, self.device, counts = dataset, device, dataset.counts
        dense_bytes = 4 * dataset.n_cells * dataset.n_features
        fits_gpu = device.type != "cpu" and dense_bytes < _MAX_GPU_MEMORY_FRACTION * get_free_bytes(str(device))
        index, weight = pad_memberships(dataset.memberships, device)
        self.tensors = {LABEL_INDEX_KEY: index, LABEL_WEIGHT_KEY: weight}
        self.tensors[LIBRARY_KEY] = to_device(dataset.library_sizes, device)
        if isinstance(counts, np.ndarray) or fits_gpu:
            self.tensors[COUNTS_KEY] = to_device(counts if isinstance(counts, np.ndarray) else counts.toarray(), device)

    def cache_inputs(self, module: ResVAEModule) -> None:
        """Standardise a dense dataset once, and not in every step."""
        if isinstance(self.dataset.counts, np.ndarray):
            counts = self.tensors[COUNTS_KEY]
            inputs = self.tensors[INPUTS_KEY] = counts.new_empty(len(counts), len(module.input_features))
            # In blocks, since each step of the transform copies its input.
            for start in range(0, len(counts), _EVALUATION_BATCH_SIZE):
                rows = slice(start, start + _EVALUATION_BATCH_SIZE)
                inputs[rows] = module.standardize_counts(counts[rows])

    def gather_cells(self, cells: Tensor) -> dict[str, Tensor]:
        """Return the minibatch for indices of shape members by cells."""
        rows = cells.flatten()
        batch = {name: values.index_select(0, rows) for name, values in self.tensors.items()}
        if COUNTS_KEY not in batch:
            batch[COUNTS_KEY] = to_device(self.dataset.counts[rows.cpu().numpy()].toarray(), self.device)
        return {name: values.unflatten(0, cells.shape) for name, values in batch.items()}


class TrainingBatches:
    """One epoch of minibatches each time it is iterated. `is_training` is members by cells."""

    def __init__(self, data: DeviceDataset, config: Config, seeds: Sequence[int], is_training: np.ndarray) -> None:
        dataset = data.dataset
        self.data, self.batch_size = data, dataset.get_batch_size(config)
        rngs = [np.random.default_rng(seed) for seed in seeds]
        if config.steps_per_epoch is None:
            # Members that train side by side need equal epochs, whichever cells they hold out.
            self.epoch_size = int(is_training.sum() if len(seeds) == 1 else dataset.n_cells * (1 - config.holdout))
            self.streams = [
                _iterate_permutations(np.flatnonzero(mask), self.epoch_size, rng)
                for mask, rng in zip(is_training, rngs, strict=True)
            ]
        else:
            self.epoch_size = config.steps_per_epoch * self.batch_size
            self.streams = [
                _iterate_draws(dataset, mask, self.epoch_size, rng) for mask, rng in zip(is_training, rngs, strict=True)
            ]

    def __len__(self) -> int:
        return -(-self.epoch_size // self.batch_size)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        cells = to_device(np.stack([next(stream) for stream in self.streams]), self.data.device)
        return map(self.data.gather_cells, cells.split(self.batch_size, dim=1))


def _iterate_permutations(cells: np.ndarray, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        yield np.resize(rng.permutation(cells), size)


def _iterate_draws(
    dataset: TrainingDataset, is_training: np.ndarray, size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Draw each cell at regular intervals, and spread each design row's cells evenly over its own intervals.

    This has far less noise than independent draws, which matters in so few steps.
    """
    probabilities = dataset.compute_draw_probabilities(is_training)
    cells = rng.permutation(np.flatnonzero(probabilities))
    cells = cells[np.argsort(dataset.design_row[cells], kind="stable")]
    probabilities, rows = probabilities[cells], dataset.design_row[cells]
    cumulative, totals = np.cumsum(probabilities), np.bincount(rows, probabilities)
    phases = (cumulative / totals[rows] + rng.random(len(totals))[rows]) % 1
    due_times = phases / probabilities
    while True:
        # A little more than `size` draws fall due in this window.
        window_end = due_times.min() + size + min(len(cells), size)
        while (draw_counts := np.ceil((window_end - due_times) * probabilities).clip(0).astype(int)).sum() < size:
            window_end += size
        drawn = np.repeat(np.arange(len(cells)), draw_counts)
        turns = np.arange(len(drawn)) - np.repeat(np.cumsum(draw_counts) - draw_counts, draw_counts)
        drawn = drawn[np.argsort(due_times[drawn] + turns / probabilities[drawn], kind="stable")[:size]]
        due_times += np.bincount(drawn, minlength=len(cells)) / probabilities
        yield cells[drawn]


class EvaluationBatches:
    """Each member's chosen cells in order. Members with fewer cells are padded with cells of weight 0."""

    def __init__(self, data: DeviceDataset, is_chosen: np.ndarray) -> None:
        sizes = is_chosen.sum(axis=1, keepdims=True)
        self.data, cells = data, np.argsort(~is_chosen, axis=1, kind="stable")[:, : sizes.max()]
        weights = (np.arange(sizes.max()) < sizes) * sizes.max() / np.maximum(sizes, 1)
        self.parts = [
            to_device(values, data.device).split(_EVALUATION_BATCH_SIZE, dim=1)
            for values in (cells, weights.astype(np.float32))
        ]

    def __len__(self) -> int:
        return len(self.parts[0])

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for cells, weights in zip(*self.parts, strict=True):
            yield self.data.gather_cells(cells) | {WEIGHTS_KEY: weights}
