"""What was tested and found, as sentences for the reader."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from resvae._data.modalities import as_list
from resvae._inference.contrasts import SHARED, ContrastSpec
from resvae._inference.evaluation import TOO_FEW_REPLICATES
from resvae._inference.selection import REJECTION_REASONS
from resvae._storage.result import Direction, Result
from resvae.get._columns import describe_selection_rule

CHANGES = {"up": "higher", "down": "lower"}
_REJECTION_TEXTS = {
    "": "the difference does not pass the cut-off",
    "not detected": "none of the compared cells has it",
    "opposite direction": "the model and the cells disagree on the direction",
    "too few replicates": "there are too few replicates to test",
    "too few counts": "there are too few counts to test",
    "not significant": "the difference is not significant",
    "ambient RNA": "ambient RNA from other cells explains the difference",
    "small fold change": "the decoded fold change is too small",
    "not consistent across levels": "the fold change is reached in too few levels, such as cell types",
    "below rank cutoff": "the rank is beyond the cut-off",
    "below min_log2fc": "the fold change is below min_log2fc",
    "below min_pct": "the percentage of cells is below min_pct",
    "not selected in any level": "no single level, such as a cell type, confirms it",
}
REJECTION_TEXTS = [_REJECTION_TEXTS.get(reason, reason) for reason in REJECTION_REASONS]
"""By rejection code. The first entry serves results that store no reasons."""

# These only choose the wording. They are rules of thumb for where a test starts to miss twofold differences.
_MIN_CELLS, _MIN_DETECTIONS, _MIN_SAMPLES_PER_GROUP = 50, 25, 4
_CANDIDATE_COUNT = 10
_EQUAL_LOG2FC = np.log2(1.1)  # within a tenth of each other
_MAX_FOLD = 100  # beyond it, a fold change says only that the reference is near zero
_MAX_NAMED = 6


def format_count(number: float, noun: str) -> str:
    """Return, for example, "1 cell" or "2,275 cells"."""
    return f"{number:,.0f} {noun}{'s' * (round(number) != 1)}"


def format_list(names: Iterable[str], max_count: int = _MAX_NAMED) -> str:
    """Join names as in a sentence, with a count in place of those beyond `max_count`."""
    names = list(map(str, names))
    if len(names) > max_count:
        names[max_count - 1 :] = [f"{len(names) - max_count + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def get_factor_specs(result: Result, factor: str) -> list[ContrastSpec]:
    """Return the contrasts of a factor. In a result without a fit, each label is compared with the others."""
    specs = [spec for spec in result.specs if (spec.factor, spec.level) == (factor, result.level)]
    return specs or [
        ContrastSpec(factor, {label: [label] for label in result.groups["group"][result.get_rows(factor=factor)]})
    ]


def list_reference_groups(spec: ContrastSpec, group: str) -> list[str]:
    """Return the groups that `group` was compared with."""
    return [name for name in spec.groups if name != group] if spec.reference is None else [spec.reference]


def describe_comparison(result: Result, factor: str) -> str:
    """Say what was compared with what, and what was held equal."""
    (spec, *other_specs), settings = get_factor_specs(result, factor), result.settings
    rows = result.get_rows(factor=factor)
    names = result.groups["group"][rows].tolist()
    if factor == settings.trend_key:
        sentences = [f"Each feature was tested for a trend along {factor}. Fold changes are per unit of {factor}."]
    elif other_specs:
        sentences = ["Each branch of the tree was compared with the other branches of its fork."]
    elif spec.reference is not None:
        subject = names[0] if len(names) == 1 else f"Each of {format_count(len(names), 'label')}"
        sentences = [f"{subject} was compared with {spec.reference}, which has no list of its own."]
        if spec.groups[spec.reference] != [spec.reference]:
            sentences.append(f"{spec.reference} stands for {format_list(spec.groups[spec.reference])}.")
    elif len(names) == 2:
        sentences = [
            f"{format_list(names)} were compared with each other, so what is higher in one is lower in the other."
        ]
    else:
        sentences = [f"Each of {format_count(len(names), 'label')} was compared with the others taken together."]
    if settings.within is not None:
        sentences.append(f"The comparison was made inside each level of {settings.within}.")
    if factor == settings.memberships:
        sentences.append("A cell can belong to these labels in part, so numbers of cells are sums of memberships.")
    covariates = [name for name in settings.columns if name != factor] + as_list(settings.batch_key)
    if covariates := [name for name in covariates if name not in (settings.within, settings.sample_key)]:
        sentences.append(f"Differences in {format_list(covariates)} were allowed for.")
    return " ".join(sentences)


def _parse_replicates(result: Result, row: int) -> tuple[int, bool] | None:
    """Return how many samples a group's test had and whether they were paired, if it had any."""
    number, _, design = result.replicates[row].rpartition(": ")[2].partition(", ")
    return (int(number), design == "paired") if number.isdigit() else None


def describe_samples(result: Result, row: int) -> str:
    """Return, for example, "8 paired samples", or nothing if no samples were tested."""
    samples = _parse_replicates(result, row)
    return "" if samples is None else format_count(samples[0], f"{'paired' if samples[1] else 'unpaired'} sample")


def describe_replicates(result: Result, factor: str) -> str:
    """Say what the test took as independent, and what follows from that."""
    sample_key = result.settings.sample_key
    if sample_key is None:
        return (
            "There are no replicates: single cells were tested. The results describe these cells, and may not hold in "
            "another donor or animal. If the labels are clusters of these same cells, the p-values are too small: "
            "they do not prove that the clusters are real."
        )
    tests = [samples for row in result.get_rows(factor=factor) if (samples := _parse_replicates(result, row))]
    if not tests:
        return f"The samples in {sample_key} were to be the replicates, but there are too few, so nothing was tested."
    numbers, paired = map(set, zip(*tests, strict=True))
    number = " to ".join(map(str, sorted({min(numbers), max(numbers)})))
    design = {True: "within each sample (paired)", False: "between samples (unpaired)"}
    return (
        f"Samples were tested, not cells: the replicates are {number} samples from the column {sample_key}. "
        f"Labels were compared {' or '.join(design[kind] for kind in sorted(paired))}."
    )


def describe_selection(result: Result, factor: str) -> str:
    """Return a sentence with the criteria that the run applied in the level of `result`."""
    criteria = describe_selection_rule(result, factor) or ["differs by any amount"]
    return f"A selected feature {format_list(criteria, len(criteria))}."


def explain_empty_sets(result: Result, row: int, directions: list[Direction], spec: ContrastSpec) -> str:
    """Give the reasons why a group's sets in these directions are empty."""
    if TOO_FEW_REPLICATES in result.replicates[row]:
        return f"There are too few replicates in {result.settings.sample_key} to test this label."
    reasons = [_describe_failed_criterion(result, row, direction, spec) for direction in directions]
    n_cells, samples = result.groups["n_cells"][row], _parse_replicates(result, row)
    reference_count = _count_reference_cells(result, row, spec)
    if min(n_cells, reference_count) < _MIN_CELLS:
        cells = (
            format_count(n_cells, "cell")
            if n_cells <= reference_count
            else f"{format_count(reference_count, 'cell')} to compare with"
        )
        reasons.append(f"With only {cells}, all but the strongest differences go unseen.")
    elif "up" in directions and (detection_count := _count_candidate_detections(result, row)) < _MIN_DETECTIONS:
        cells = format_count(detection_count, "cell")
        reasons.append(f"The data are sparse: its best-ranked features were each seen in about {cells}.")
    if samples and samples[0] < _MIN_SAMPLES_PER_GROUP * (1 if samples[1] else 2):
        reasons.append(f"With only {describe_samples(result, row)}, all but the most consistent differences go unseen.")
    return " ".join(reasons)


def _describe_failed_criterion(result: Result, row: int, direction: Direction, spec: ContrastSpec) -> str:
    evidence, fdr, change = result.evidence, result.rule.fdr, CHANGES[direction]
    if fdr is None:
        return f"No feature is {change} by enough to pass the cut-off."
    has_direction = evidence.log2fc[row] > 0 if direction == "up" else evidence.log2fc[row] < 0
    significant = has_direction & (evidence.log10_pval_adj[row] <= np.log10(fdr))
    if not (count := int(significant.sum())):
        return f"No feature is significantly {change}."
    rejection = result.selection.rejection
    code = 0 if rejection is None else np.bincount(rejection[row, significant]).argmax()
    text = f"{format_count(count, 'feature')} {'is' if count == 1 else 'are'} significantly {change}, but "
    text += f"{'mostly ' * (count > 1)}{REJECTION_TEXTS[code]}."
    if direction == "up" and len(spec.groups) > 2 and (rivals := _find_close_rivals(result, row, significant)):
        text += f" The level is {'mostly ' * (count > 1)}just as high in {' or '.join(rivals)}."
    return text


def _count_candidate_detections(result: Result, row: int) -> float:
    return (
        np.median(result.evidence.pct_in[row, result.get_ranking(row)[:_CANDIDATE_COUNT]])
        * result.groups["n_cells"][row]
    )


def _count_reference_cells(result: Result, row: int, spec: ContrastSpec) -> float:
    """Count the cells that a group was compared with."""
    groups, others = result.groups, list_reference_groups(spec, result.groups["group"][row])
    if spec.reference is None:
        return groups["n_cells"][(groups["factor"] == spec.factor) & groups["group"].isin(others)].sum()
    # A reference has no row.
    combinations = result.fit.combinations
    codes = np.flatnonzero(np.isin(combinations.labels[spec.factor], spec.groups[spec.reference]))
    inside = np.isin(combinations.get_codes(spec.factor), codes)
    if result.level != SHARED:
        inside &= combinations.get_codes(str(result.settings.within)) == result.level
    return result.fit.n_cells[inside].sum()


def _find_close_rivals(result: Result, row: int, features: np.ndarray) -> list[str]:
    """Return the one or two labels that match this one in most of these features, if there are such."""
    rival, fold = result.evidence.rival, result.evidence.log2fc_rival
    if rival is None or fold is None:
        return []
    matched = np.bincount(rival[row, features & (fold[row] < _EQUAL_LOG2FC)], minlength=len(result.tables.rivals))
    closest = np.argsort(-matched, kind="stable")[:2]
    most = matched[closest].cumsum() > np.count_nonzero(features) / 2
    return result.tables.rivals[closest[: most.argmax() + 1]].tolist() if most.any() else []


def _format_fold(log2fc: float) -> str:
    fold = 2 ** min(abs(log2fc), 64)
    return f">{_MAX_FOLD}-fold" if fold > _MAX_FOLD else f"{fold:.{int(fold < 9.95)}f}-fold"


def describe_fold_change(log2fc: float) -> str:
    """Return, for example, "4.2-fold higher"."""
    return "" if np.isnan(log2fc) else f"{_format_fold(log2fc)} {'higher' if log2fc > 0 else 'lower'}"


def describe_low_confidence(confidence: float) -> str:
    """Return a warning for a selected feature that fewer than half of the members select, or else an empty string."""
    if confidence >= 0.5:
        return ""
    return f"only {confidence:.0%} of the members select it" if confidence else "no member selects it"


def describe_rival(log2fc: float, rival: str) -> str:
    """Return, for example, "4.2-fold over NK"."""
    if abs(log2fc) < _EQUAL_LOG2FC:
        return f"as high in {rival}"
    return f"{_format_fold(log2fc)} over {rival}" if log2fc > 0 else f"higher in {rival}"
