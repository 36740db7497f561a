"""Label transfer from stored fits to a query that is read in blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse, special

from resvae._data.factors import combine_codes, encode_one_hot
from resvae._data.unmeasured_features import Partition, find_unmeasured_features
from resvae._stats.label_likelihood import LabelProfiles
from resvae._stats.label_transfer import Classifier, EncodedCells, Encoder, calibrate_scores
from resvae._stats.novelty import NoveltyModel

from .differential_test import DifferentialTester
from .fit import Fit

# The model is fitted to a sample of the query, which bounds its memory.
_SAMPLE_SIZE_RANGE, _MAX_SAMPLED_VALUES = (2_000, 10_000), 25_000_000
_CELLS_PER_CHUNK = 10_000
_MIN_CELLS_FOR_UNMEASURED = 20  # in fewer cells, an expressed feature is often zero by chance
_REFIT_RANGE = (0.1, 0.95)  # fractions of unknown cells at which the classifier is fitted again without them
_MIN_KNOWN_PROBABILITY = 0.2  # a doubtful cell above this keeps its label, with a low confidence
_MAX_LOG_ODDS = 12  # of one modality, so that it cannot overrule a better one

type CountBlocks = Iterator[tuple[slice, sparse.csr_array]]


def decode_profiles(fit: Fit, factor: str, pvalues: np.ndarray | None = None) -> LabelProfiles:
    """Return the decoded profile of each label combination that has a label of `factor`, over the detected features.

    If each sample has only one label of `factor`, the labels' profiles also differ by their samples' own effects,
    which a new sample does not share. Each feature's differences are then multiplied by 1 minus its entry in `pvalues`,
    the adjusted p-values of the test between samples.
    """
    decoders, codes = fit.decoders, fit.combinations.get_codes(factor)
    if decoders.baseline is None:
        means = np.maximum(DifferentialTester(fit, n_threads=1).means, 0)
    else:
        means = fit.subtract_pseudocount(np.exp(decoders.baseline))
    root_means = np.sqrt(means if decoders.sqrt_moment_ratio is None else means * decoders.sqrt_moment_ratio)
    moments = means[codes >= 0], root_means[codes >= 0]
    if pvalues is not None and _is_constant_within_samples(fit, codes):
        others = [fit.combinations.get_codes(name) + 1 for name in fit.combinations.labels if name != factor]
        strata = combine_codes([np.zeros(len(codes), int), *others])[codes >= 0]
        for values in moments:
            values += pvalues * (pd.DataFrame(values).groupby(strata).transform("mean").to_numpy() - values)
    return LabelProfiles(*moments, fit.model.effective_cells[codes >= 0], codes[codes >= 0], fit.median_detected_count)


def _is_constant_within_samples(fit: Fit, codes: np.ndarray) -> bool:
    if fit.groups.sample is None:
        return False
    labels = fit.groups.memberships[:, np.flatnonzero(codes >= 0)] @ encode_one_hot(codes[codes >= 0], codes.max() + 1)
    by_sample = encode_one_hot(fit.groups.sample, fit.groups.sample.max() + 1).T @ labels
    return bool(((by_sample > 0).sum(axis=1) <= 1).all())


@dataclass(frozen=True)
class QueryModality:
    """The counts of one modality of a query, and the reference's profiles over the same features."""

    profiles: LabelProfiles
    """All modalities have the same label combinations, in the same order."""
    marker_count: int
    iterate_blocks: Callable[[], CountBlocks]
    cell_indices: np.ndarray
    """Each row's index among all cells of the query."""
    values_per_cell: float
    partitions: Sequence[Partition] | None
    """The groupings of the rows in which to look for unmeasured features. `None` takes all zeros as measured."""


def transfer_labels(modalities: Sequence[QueryModality], cell_count: int) -> np.ndarray:
    """Return cells by labels: probabilities that sum to 1, or zeros for an unknown or empty cell.

    The probability that the reference lacks a cell's type is spread evenly over the labels.
    """
    values_per_cell = max(sum(modality.values_per_cell for modality in modalities), 1)
    sample_size = np.clip(_MAX_SAMPLED_VALUES / values_per_cell, *_SAMPLE_SIZE_RANGE)
    is_sampled = np.random.default_rng(0).random(cell_count) < sample_size / cell_count
    label_codes = modalities[0].profiles.label_codes
    probabilities = np.zeros((cell_count, label_codes.max() + 1), np.float32)
    encoded = [parts for modality in modalities if (parts := _encode_modality(modality, is_sampled))]
    if not encoded:
        return probabilities

    encoders, sample_counts, cells = zip(*encoded, strict=True)
    sample_cells = [modality.subset_cells(is_sampled) for modality in cells]
    model = _LabelModel.fit(encoders, sample_counts, sample_cells, slice(None))
    is_known = model.predict(sample_cells)[1] >= 0.5
    if _REFIT_RANGE[0] < 1 - is_known.mean() < _REFIT_RANGE[1]:
        model = _LabelModel.fit(encoders, sample_counts, sample_cells, is_known)
    for start in range(0, cell_count, _CELLS_PER_CHUNK):
        chunk = slice(start, start + _CELLS_PER_CHUNK)
        scores, known = model.predict([modality.subset_cells(chunk) for modality in cells])
        label_probabilities, known = calibrate_scores(scores, label_codes), known[:, None]
        probabilities[chunk] = known * label_probabilities + (1 - known) / probabilities.shape[1]
        probabilities[chunk] *= known >= _MIN_KNOWN_PROBABILITY
    return probabilities


def _encode_modality(
    modality: QueryModality, is_sampled: np.ndarray
) -> tuple[Encoder, sparse.csr_array, EncodedCells] | None:
    """Return the encoder, the sampled cells' counts and all cells' encodings, or `None` if the sample has no counts."""
    is_sampled_row = is_sampled[modality.cell_indices]
    counts = sparse.vstack([block[is_sampled_row[rows]] for rows, block in modality.iterate_blocks()], format="csr")
    features = _find_measured_features(counts, modality.partitions, is_sampled_row)
    if len(features) < 2 or not counts.nnz:
        return None
    counts = counts[:, features]
    encoder = Encoder.fit(modality.profiles.subset_features(features), counts, modality.marker_count)

    sizes = len(modality.profiles.means), encoder.components.shape[1]
    log_likelihoods, embedding = (np.zeros((len(is_sampled), size), np.float32) for size in sizes)
    cells = EncodedCells(log_likelihoods, embedding, np.zeros(len(is_sampled), bool))
    blocks = ((rows, block[:, features]) for rows, block in modality.iterate_blocks())
    for rows, block in [(slice(None), counts)] if is_sampled_row.all() else blocks:
        for name, values in vars(encoder.encode(block)).items():
            getattr(cells, name)[modality.cell_indices[rows]] = values

    sample_indices = (np.cumsum(is_sampled) - 1)[modality.cell_indices[is_sampled_row]]
    alignment = encode_one_hot(sample_indices, int(is_sampled.sum())).T.tocsr()
    return encoder, (alignment @ counts).astype(np.float32, copy=False), cells


def _find_measured_features(
    counts: sparse.csr_array, partitions: Sequence[Partition] | None, is_sampled_row: np.ndarray
) -> np.ndarray:
    """Return the indices of the features without those that all cells, or all cells of a batch, lack."""
    if partitions is None or counts.shape[0] < _MIN_CELLS_FOR_UNMEASURED:
        return np.arange(counts.shape[1])
    is_measured = np.bincount(counts.indices, minlength=counts.shape[1]) > 0
    for partition in partitions:
        levels = encode_one_hot(partition.levels.codes[is_sampled_row], len(partition.levels.categories))
        detections = (levels.T @ counts.sign()).toarray() * is_measured
        is_measured &= ~find_unmeasured_features(partition, detections, levels.sum(axis=0))
    return np.flatnonzero(is_measured)


@dataclass(frozen=True)
class _LabelModel:
    classifier: Classifier
    novelty_models: list[NoveltyModel]

    @classmethod
    def fit(
        cls,
        encoders: Sequence[Encoder],
        counts: Sequence[sparse.csr_array],
        cells: Sequence[EncodedCells],
        training_cells: np.ndarray | slice,
    ) -> _LabelModel:
        """Fit the classifier to `training_cells`, and each modality's novelty model to all of its cells."""
        classifier = Classifier.fit(encoders, [modality[training_cells] for modality in counts])
        best_profiles, novelty_models = classifier.compute_scores(cells).argmax(axis=1), []
        for encoder, modality_counts, modality in zip(encoders, counts, cells, strict=True):
            rows = modality.has_counts
            arguments = modality_counts[rows], modality.leading_components[rows], best_profiles[rows]
            novelty_models.append(NoveltyModel.fit(encoder.profiles, encoder.model.markers, *arguments))
        return cls(classifier, novelty_models)

    def predict(self, cells: Sequence[EncodedCells]) -> tuple[np.ndarray, np.ndarray]:
        """Return the profiles' scores, and the probability that the reference has a cell's type."""
        scores, weights = self.classifier.compute_scores(cells), self.classifier.compute_modality_shares(cells)
        by_modality = [
            model.compute_log_odds(modality.leading_components, scores.argmax(axis=1))
            for model, modality in zip(self.novelty_models, cells, strict=True)
        ]
        log_odds = np.sum(weights * np.clip(by_modality, -_MAX_LOG_ODDS, _MAX_LOG_ODDS), axis=0)
        return scores, special.expit(-log_odds) * weights.any(axis=0)
