"""What members with the same settings train on, in one modality or in several that share cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from resvae._data.members import Member, MemberResult
from resvae._data.pairing import PairedCells
from resvae._data.training_dataset import TrainingDataset, sample_stratified
from resvae._inference.fit import build_linear_model, compute_pseudocount
from resvae._inference.free_encoder import FreeEncoder
from resvae._inference.linear_fit import Exclusion, LinearEstimator
from resvae._inference.training_cells import CellSample, build_training_dataset, select_informative_features
from resvae._threads import get_thread_count

from .job import Job

_MIN_CELLS_PER_LABEL = 100  # in the sample, where there are too many labels for `max_cells`


@dataclass(frozen=True)
class TrainingInputs:
    """What the members of a task need, and what is sent to a worker once."""

    dataset: TrainingDataset
    prediction_design: sparse.csr_array
    """The memberships at which the label combinations are decoded."""


class TrainingTask:
    """Builds the members' inputs, and turns their results into profiles over all features of each modality."""

    def __init__(
        self, jobs: Sequence[Job], estimators: Sequence[LinearEstimator], paired: PairedCells, members: list[Member]
    ) -> None:
        config, n_threads = members[0].config, get_thread_count(jobs[0].options.n_jobs)
        self.estimators, self.features = estimators, None
        # Residual dimensions affect no marker. They are trained for the links between modalities.
        if config.loss == "nb" and len(jobs) == 1:
            members = [replace(member, config=replace(member.config, free_dims=0)) for member in members]
        self.members = members
        if config.is_log_linear_count_model:
            cell_count = max(config.max_cells, _MIN_CELLS_PER_LABEL * paired.label_count)
            rng = np.random.default_rng([members[0].ensemble_seed, 3])
            paired = paired.subset_cells(sample_stratified(paired.design_row, cell_count, rng))
            self.features = [
                select_informative_features(
                    estimator,
                    config.max_features,
                    compute_pseudocount(config, estimator.data.counts.median_detected_count),
                    with_variable=bool(members[0].config.free_dim_count),
                )
                for estimator in estimators
            ]
        self.samples = [
            CellSample.read(job.matrix, estimator, cells, n_threads)
            for job, estimator, cells in zip(jobs, estimators, paired.cell_indices, strict=True)
        ]
        data = jobs[0].data
        regression = build_linear_model(data.patterns, data.combinations, data.counts.sums.weight)
        dataset = build_training_dataset(estimators, paired, self.samples, self.features)
        self.inputs = TrainingInputs(dataset, regression.build_prediction_design(data.combinations.n_exclusive))

    def find_training_cells(self, member: Member) -> np.ndarray:
        """Mask a member's cells in the dataset. The first modality that has a cell decides."""
        is_training = np.empty(self.inputs.dataset.n_cells, bool)
        for estimator, sample in reversed(list(zip(self.estimators, self.samples, strict=True))):
            is_training[sample.rows] = estimator.find_training_cells(member, sample.cells)
        return is_training

    def compute_profiles(self, modality: int, member: Member, result: MemberResult) -> np.ndarray:
        """Return a modality's label combinations by detected features.

        A count regression's decoder is solved exactly for all features, with each cell weighted by its latent value.
        The weights that minibatches gave it describe a label's typical cell and not its mean, and would lose a fifth of
        the response of a label that holds several cell types.
        """
        if self.features is None:
            return result.profiles
        estimator, sample = self.estimators[modality], self.samples[modality]
        pseudocount = compute_pseudocount(member.config, estimator.data.counts.median_detected_count)
        is_sampled = estimator.find_training_cells(member, sample.cells)
        exclusion = estimator.build_exclusion(sample.cells, sample.values, is_sampled, result.cell_weights[sample.rows])
        return estimator.fit_member(member, pseudocount, exclusion)

    def build_mean_exclusion(self, modality: int, results: Sequence[MemberResult]) -> Exclusion:
        """Weight each cell by its mean over the members that trained on it."""
        by_index = {member.index: member for member in self.members}
        vote_counts = np.sum([self.find_training_cells(by_index[result.index]) for result in results], axis=0)
        removed = np.sum([1 - result.cell_weights for result in results], axis=0) / np.maximum(vote_counts, 1)
        sample = self.samples[modality]
        is_sampled = np.ones(len(sample.rows), bool)
        return self.estimators[modality].build_exclusion(
            sample.cells, sample.values, is_sampled, 1 - removed[sample.rows]
        )

    def build_free_encoder(self, modality: int, results: Sequence[MemberResult]) -> FreeEncoder | None:
        """Return a modality's part of the encoder, if free dimensions were trained."""
        config = self.members[0].config
        if self.features is None or not config.free_dim_count or config.transform == "log":
            return None
        features, start = self.features[modality], sum(map(len, self.features[:modality]))
        weights = np.stack([result.free_encoder[start : start + len(features)] for result in results])
        libraries = self.samples[modality].values.library_of_feature[features]
        return FreeEncoder(features, libraries, weights, config.transform == "sqrt")
