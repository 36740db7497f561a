"""What the candidate programs mean for all features of each library, trained or not."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from resvae._inference.evaluation import FeatureStatistics
from resvae._inference.selection import MIN_LOG_FOLD
from resvae._threads import map_in_threads

from .diagnostics import compare_with_labels, correlate_with_library_size
from .features import ActivityContrast, compute_feature_statistics
from .matching import MatchedPrograms, compute_usage_weights
from .residuals import LibraryResiduals
from .sample import ProgramSample

_FDR = 0.05


@dataclass(frozen=True)
class LibraryRefit:
    """The effects of the candidate programs in one library."""

    modality: int
    columns: np.ndarray
    """Its features, as column indices of the modality's matrix."""
    weights: np.ndarray
    """Members by programs by features: log fold changes."""
    statistics: FeatureStatistics
    enriched_counts: np.ndarray
    library_size_correlations: np.ndarray
    label_cosines: np.ndarray
    """Programs by label combinations."""


def refit_libraries(
    sample: ProgramSample, matched: MatchedPrograms, is_training: np.ndarray, n_threads: int
) -> list[LibraryRefit]:
    """Contrast all features by usage. A member applies its own loadings to the cells that it did not train on."""
    weights = compute_usage_weights(matched.loadings)
    usage, labels = sample.residuals @ weights, sample.paired.memberships[sample.cells][:, : sample.paired.label_count]
    member_usage = [sample.residuals @ compute_usage_weights(loadings) for loadings in matched.member_loadings]

    def refit_member(residuals: LibraryResiduals, member: int) -> np.ndarray:
        return ActivityContrast.from_usage(residuals, member_usage[member], ~is_training[member]).compute_log_folds()

    refits = []
    for library, trained_weights in zip(sample.libraries, sample.split_by_library(weights), strict=True):
        residuals = library.residuals
        folds = np.stack(list(map_in_threads(partial(refit_member, residuals), range(len(is_training)), n_threads)))
        own_weights = np.zeros((len(residuals.model.columns), weights.shape[1]), np.float32)
        own_weights[library.trained] = trained_weights
        contrast = ActivityContrast.from_usage(residuals, usage, np.ones(len(usage), bool))
        statistics = compute_feature_statistics(residuals, contrast, usage, own_weights)
        is_enriched = (np.median(folds, axis=0) >= MIN_LOG_FOLD) & (statistics.log10_pval_adj <= np.log10(_FDR))
        refits.append(
            LibraryRefit(
                library.modality,
                residuals.model.columns,
                folds,
                statistics,
                is_enriched.sum(axis=1),
                correlate_with_library_size(residuals, usage, is_enriched.T),
                compare_with_labels(residuals, contrast, labels, library.trained),
            )
        )
    return refits
