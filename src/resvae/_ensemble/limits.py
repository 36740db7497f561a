"""The size and memory limits of a run, which are checked before the matrix is read."""

from __future__ import annotations

from resvae._config import Config
from resvae._data.covariate_patterns import CovariatePatterns, count_pseudobulks
from resvae._data.label_combinations import LabelCombinations
from resvae._data.matrix import Matrix
from resvae._inference.contrasts import ContrastSpec

from .memory import get_available_bytes
from .training_cost import estimate_training_bytes

MAX_FEATURES = 2_000_000  # ten times the peaks of a large atlas
_MAX_MASKED_COLUMNS = 100_000  # the aggregation folds the columns outside the mask into this many accumulators
# Bytes for each feature, from the arrays' types.
_PER_PATTERN, _PER_PSEUDOBULK, _PER_DECODED_PROFILE, _PER_RESULT_ROW = 56, 8, 5, 100
_PER_SAMPLE, _PER_NUISANCE_COLUMN = 300, 24
_PER_STORED_VALUE, _PER_DESIGN_ENTRY = 24, 64


def check_limits(
    matrix: Matrix,
    combinations: LabelCombinations,
    patterns: CovariatePatterns,
    specs: list[ContrastSpec],
    configs: list[Config],
) -> None:
    """Raise if there are more than `MAX_FEATURES` features, or the run would not fit in the available memory."""
    if len(matrix.features) > MAX_FEATURES:
        raise ValueError(
            f"There are {len(matrix.features):,} features, and the limit is {MAX_FEATURES:,}. Subset them."
        )
    n_features, (pattern_count, n_labels) = len(matrix.features), patterns.memberships.shape
    column_count = min(matrix.n_columns, n_features + _MAX_MASKED_COLUMNS)
    per_label = max(config.pools_per_label or 10 for config in configs)
    sampled_count = max(
        max(config.max_cells, 100 * len(combinations)) if config.is_log_linear_count_model else matrix.n_cells
        for config in configs
    ) * any(config.estimator == "vae" for config in configs)
    input_bytes = _PER_PSEUDOBULK * column_count * count_pseudobulks(patterns, per_label).sum()
    input_bytes += _PER_STORED_VALUE * min(sampled_count, matrix.n_cells) * matrix.values_per_cell
    row_count = sum(len(spec.groups) for spec in specs)
    result_bytes = n_features * (_PER_DECODED_PROFILE * len(configs) * len(combinations) + _PER_RESULT_ROW * row_count)
    training_bytes = max(
        estimate_training_bytes(config, n_features, n_labels, config.batch_size or n_labels) for config in configs
    )
    sample_count = 0 if patterns.sample is None else patterns.sample.max() + 1
    nuisance_count = n_labels - combinations.n_exclusive
    test_bytes = _PER_PATTERN * pattern_count * column_count + _PER_DESIGN_ENTRY * pattern_count * nuisance_count
    test_bytes += n_features * (_PER_SAMPLE * sample_count + _PER_NUISANCE_COLUMN * nuisance_count)
    required, available = input_bytes + max(test_bytes, result_bytes, 2 * training_bytes), get_available_bytes()
    if required > available:
        raise MemoryError(
            f"n_members={len(configs)} on {n_labels} labels and batches, {sample_count} samples and {n_features:,} "
            f"features need about {required / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is free. "
            "Use fewer members, labels, batches or features."
        )
