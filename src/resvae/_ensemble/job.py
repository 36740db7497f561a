"""Everything that one modality needs before its members are fitted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from resvae._data.covariate_patterns import CovariatePatterns
from resvae._data.design import Design
from resvae._data.label_combinations import LabelCombinations
from resvae._data.matrix import Matrix
from resvae._data.preparation import PreparedData, prepare_data
from resvae._inference.contrasts import ContrastSpec, build_default_specs, check_estimable
from resvae._threads import get_thread_count

from .limits import check_limits
from .options import Options

_MAX_CROSSED = 500  # combinations of labels; each costs as much as a label does


@dataclass(frozen=True)
class Job:
    """A validated request, with its aggregated counts."""

    options: Options
    matrix: Matrix
    data: PreparedData
    specs: list[ContrastSpec]
    settings: dict[str, Any]


def prepare_job(matrix: Matrix, design: Design, options: Options) -> Job:
    """Validate the design and the memory that it needs, and then aggregate the counts."""
    configs = [member.config for member in options.members]
    within = next((factor.name for factor in design.get_factors("within")), None)
    trend = next((factor for factor in design.factors if factor.value_range is not None), None)

    def build_specs(combinations: LabelCombinations) -> list[ContrastSpec]:
        return build_default_specs(combinations, within, options.reference, None if trend is None else trend.name)

    def validate(design: Design, combinations: LabelCombinations, patterns: CovariatePatterns) -> None:
        specs = build_specs(combinations)
        design.check_replicated()
        check_limits(matrix, combinations, patterns, specs, configs)
        check_estimable(specs, combinations, patterns, within)

    data = prepare_data(
        matrix,
        design,
        # The published model has additive factors.
        max_crossed=_MAX_CROSSED if all(config.weights_are_log_folds for config in configs) else 0,
        pseudobulks_per_label=max(config.pools_per_label or 10 for config in configs),
        validate=validate,
        n_threads=get_thread_count(options.n_jobs),
    )
    specs = build_specs(data.combinations)
    settings = {
        "within": within,
        "reference": {spec.factor: spec.reference for spec in specs if spec.reference is not None},
        "controlled": sorted({spec.factor for spec in specs if spec.reference is not None}),
        "sample_key": None if data.design.samples is None else data.design.samples.name,
        "trend_key": None if trend is None else trend.name,
        "trend_range": None if trend is None else trend.value_range,
        "layer": matrix.layer,
        "use_raw": matrix.use_raw,
        "scale": str(matrix.scale),
    }
    return Job(options, matrix, data, specs, settings)
