"""From paired modalities to their programs: sample, train, match, refit, filter and project."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from resvae._data.factors import Factor, encode_one_hot
from resvae._data.matrix import Matrix
from resvae._data.pairing import PairedCells
from resvae._data.preparation import PreparedData
from resvae._data.replicates import MIN_REPLICATE_CELLS
from resvae._data.training_dataset import sample_stratified
from resvae._inference.evaluation import FeatureStatistics
from resvae._inference.programs.activity import compute_activity
from resvae._inference.programs.diagnostics import count_supporting_samples
from resvae._inference.programs.matching import MatchedPrograms, compute_usage_weights, match_programs
from resvae._inference.programs.refit import LibraryRefit, refit_libraries
from resvae._inference.programs.sample import ProgramSample
from resvae._inference.programs.start import MIN_DETECTED_CELLS
from resvae._inference.selection import Selection
from resvae._inference.settings import RunSettings
from resvae._messages import warn
from resvae._storage.member_weights import build_result_from_weights
from resvae._storage.result import Result
from resvae._threads import get_thread_count, limit_blas_threads

from .options import Options
from .program_members import ProgramMembers, train_program_members
from .run import tabulate_histories

FACTOR = "program"
MEMBER_COUNT = 8
_MIN_CELLS, _MAX_CELLS = 40, 12_000  # more are sampled, equally many from each design row
_NOISE_LEVEL = 1.25  # in standard errors of a loading
_MIN_CONFIDENCE = 0.5
_MIN_FEATURES = 5  # enriched in a program; a small panel needs a tenth of its features, and at least two
_MAX_SIZE_CORRELATION = 0.5
_MAX_UNLABELED_SIZE_CORRELATION = 0.8  # identities differ in library size, and without labels they are programs
_MIN_LABEL_COSINE = 0.85
_MIN_SAMPLE_FRACTION = 0.5


@dataclass(frozen=True)
class ProgramInput:
    """One modality, prepared."""

    matrix: Matrix
    data: PreparedData
    samples: Factor | None
    settings: RunSettings


@dataclass(frozen=True)
class Programs:
    """The programs of modalities that share cells."""

    results: list[Result]
    table: pd.DataFrame
    usage: np.ndarray
    """Paired cells by programs."""
    obs_indices: list[np.ndarray]
    """For each modality and paired cell: the cell's row in the user's matrix, or -1."""


def run_programs(
    inputs: Sequence[ProgramInput], paired: PairedCells, n_programs: int | None, first_number: int, options: Options
) -> Programs:
    """Find the programs, and number them from `first_number`. `n_programs=None` keeps all that replicate."""
    n_threads, rng = get_thread_count(options.n_jobs), np.random.default_rng([options.seed, 3])
    cells, min_count = sample_stratified(paired.design_row, _MAX_CELLS, rng), n_programs or 0
    if len(cells) < _MIN_CELLS:
        raise ValueError(f"Programs need at least {_MIN_CELLS} usable cells, and there are {len(cells)}.")
    matrices, modalities = [each.matrix for each in inputs], [each.data for each in inputs]
    with limit_blas_threads():
        sample = ProgramSample(matrices, modalities, paired, cells, rng, n_threads)
        if sample.residuals.shape[1] < 2:
            raise ValueError(f"{matrices[0].name} has fewer than two features that {MIN_DETECTED_CELLS} cells have.")
        trained = train_program_members(sample, min_count, options)
        matched = match_programs(trained.loadings, _NOISE_LEVEL * trained.loading_error, _MIN_CONFIDENCE, min_count)
        refits = refit_libraries(sample, matched, trained.is_training, n_threads)
        kept = _choose_programs(sample, matched, refits, n_programs)
        usage = sample.compute_usage(compute_usage_weights(matched.loadings)[:, kept], n_threads)
    table = pd.DataFrame(
        {
            "group": pd.array([f"{FACTOR}_{first_number + index}" for index in range(len(kept))], str),
            "confidence": matched.confidence[kept],
            "active_fraction": compute_activity(usage).mean(axis=0, dtype=float),
            "resembles": _name_resembled_labels(modalities[0], refits)[kept],
        }
    )
    if (samples := inputs[0].samples) is not None:
        table = table.assign(**_assess_samples(sample, samples, matched.loadings[kept]))
    names, cell_counts = table["group"].tolist(), (table["active_fraction"] * len(usage)).round().astype(int).to_numpy()
    results = [
        _build_result(each, [refit for refit in refits if refit.modality == index], kept, names, cell_counts, trained)
        for index, each in enumerate(inputs)
    ]
    return Programs(results, table, usage, sample.obs_indices)


def _assess_samples(sample: ProgramSample, samples: Factor, loadings: np.ndarray) -> dict[str, np.ndarray]:
    """Count the biological replicates that have each program, in the cells of the first modality."""
    obs_indices = sample.obs_indices[0][sample.cells]
    memberships = encode_one_hot(np.where(obs_indices < 0, -1, samples.codes[obs_indices]), len(samples.labels))
    counts = count_supporting_samples(sample.residuals, loadings, memberships)
    sample_count = np.count_nonzero(memberships.sum(axis=0) >= MIN_REPLICATE_CELLS)
    return {"n_samples": counts, "holds_across_samples": counts >= max(_MIN_SAMPLE_FRACTION * sample_count, 2)}


def _choose_programs(
    sample: ProgramSample, matched: MatchedPrograms, refits: list[LibraryRefit], n_programs: int | None
) -> np.ndarray:
    """Return the indices of the candidates that replicate, have several features and are not library size."""
    min_count = np.clip(sample.residuals.shape[1] // 10, 2, _MIN_FEATURES)
    max_correlation = _MAX_SIZE_CORRELATION if sample.paired.label_count > 1 else _MAX_UNLABELED_SIZE_CORRELATION
    is_valid = (matched.confidence >= _MIN_CONFIDENCE) & (sum(refit.enriched_counts for refit in refits) >= min_count)
    is_valid &= np.max([refit.library_size_correlations for refit in refits], axis=0) <= max_correlation
    if n_programs is not None and is_valid.sum() < n_programs:
        warn(f"n_programs={n_programs}, but only the first {is_valid.sum()} are reliable. The others may be noise.")
    return np.argsort(~is_valid, kind="stable")[: is_valid.sum() if n_programs is None else n_programs]


def _name_resembled_labels(data: PreparedData, refits: list[LibraryRefit]) -> np.ndarray:
    """Return each candidate's most similar label in the library that has most of its features, if similar enough."""
    combinations = data.combinations
    names = [
        ", ".join(labels[code] for labels, code in zip(combinations.labels.values(), codes, strict=True))
        for codes in combinations.codes
    ]
    main_library = np.argmax([refit.enriched_counts for refit in refits], axis=0)
    cosines = np.array([refit.label_cosines for refit in refits])[main_library, np.arange(len(main_library))]
    is_similar = cosines.max(axis=1) >= _MIN_LABEL_COSINE
    return np.where(is_similar, np.array(names)[cosines.argmax(axis=1)], "")


def _build_result(
    modality: ProgramInput,
    refits: list[LibraryRefit],
    kept: np.ndarray,
    names: list[str],
    cell_counts: np.ndarray,
    trained: ProgramMembers,
) -> Result:
    """Join the libraries of one modality, in the order of its features."""
    matrix = modality.matrix
    columns = pd.Index(np.concatenate([refit.columns for refit in refits]))
    positions = columns.get_indexer(np.arange(matrix.n_columns) if matrix.columns is None else matrix.columns)

    def join_libraries(parts: list[np.ndarray]) -> np.ndarray:
        return np.where(positions < 0, 0, np.concatenate(parts, axis=-1).take(kept, axis=-2)[..., positions]).astype(
            "f4"
        )

    statistics = [[getattr(refit.statistics, field.name) for refit in refits] for field in fields(FeatureStatistics)]
    return build_result_from_weights(
        join_libraries([refit.weights for refit in refits]),
        matrix.features,
        names,
        factor=FACTOR,
        settings=modality.settings,
        cell_counts=cell_counts,
        detected=positions >= 0,
        symbols=matrix.symbols,
        configs=[member.config for member in trained.members],
        history=tabulate_histories(trained.members, trained.histories),
        evidence=FeatureStatistics(*(join_libraries(parts) for parts in statistics if parts[0] is not None)),
        selection=None if names else _build_empty_selection(len(trained.members), len(positions)),
    )


def _build_empty_selection(member_count: int, feature_count: int) -> Selection:
    votes, counts = np.zeros((2, 0, feature_count), np.uint8), np.zeros((2, member_count, 0), np.int32)
    return Selection(votes > 0, votes, counts, counts[:, 0], votes[0])
