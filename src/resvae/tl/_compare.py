"""Further comparisons from a stored fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from resvae._data.modalities import Data, Names, as_list
from resvae._docs import document_parameters
from resvae._inference.contrasts import ContrastSpec, expand_specs_by_level
from resvae._messages import build_unknown_name_error, check_choice, format_names
from resvae._storage.result import Result
from resvae._storage.results import check_key, read_results, write_results


@document_parameters
def compare(
    data: Data,
    groups: Any,
    reference: Any = None,
    *,
    factor: str | None = None,
    modality: Names = None,
    key: str = "resvae",
    key_added: str = "resvae_compare",
) -> None:
    """Find what separates some labels, from the stored fit. It trains nothing and does not read the matrix.

    Parameters
    ----------
    {data}
    groups
        A label, a list of labels, or a dict of names to lists of labels, which merges each list's cells.
    reference
        What each of `groups` is compared with: a label, a list of labels to merge, or a name in `groups`.
        `None` compares `groups` with each other, or a single one with all other labels.
    factor
        The factor of the labels. It is needed only if two factors have them all.
    modality
        For a MuData: a name or several. `None` takes all that ran.
    {key}
    key_added
        Where the result goes.

    Returns
    -------
    `uns[key_added]`
        A result like that of :func:`ensemble`, with its samples, batches and rule of selection. Getters, plots,
        enrichment and exports read it through `key=`. A new run under `key` drops it.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.tl.ensemble(adata, "cell_type")
    >>> rv.tl.compare(adata, "Mk", "Ery")
    >>> rv.get.features(adata, "Mk", key="resvae_compare").feature[0]
    'Fli1'
    """
    check_key(data, key_added)
    if key_added == key:
        raise ValueError(f"key_added={key_added!r} would overwrite the fit that it is read from. Choose another.")
    results = {}
    for name, result in read_results(data, key, modality).items():
        spec = _build_spec(result, groups, reference, factor)
        results[name] = result.evaluate_contrasts(
            expand_specs_by_level([spec], result.fit.combinations, result.settings.within)
        )
    write_results(data, key_added, results, fit_of=key)


def _build_spec(result: Result, groups: Any, reference: Any, factor: str | None) -> ContrastSpec:
    named = groups if isinstance(groups, Mapping) else {label: label for label in as_list(groups)}
    labels_by_group = {str(name): _normalize_labels(labels) for name, labels in named.items()}
    if not labels_by_group:
        raise ValueError("groups is empty. Name a label, a list of labels, or a dict of lists.")
    control = None
    if isinstance(reference, Mapping):
        if len(reference) != 1:
            raise ValueError(f"A dict for reference must have one entry, not {len(reference)}.")
        ((control, merged),) = ((str(name), _normalize_labels(labels)) for name, labels in reference.items())
    elif reference is not None:
        merged = _normalize_labels(reference)
        control = " + ".join(merged)
    if control is not None:
        labels_by_group.setdefault(control, merged)

    listed = [label for labels in labels_by_group.values() for label in labels]
    factor, labels = _find_factor(result, listed, factor)
    if empty := [name for name, merged in labels_by_group.items() if not merged]:
        raise ValueError(f"{format_names(empty)} has no labels.")
    if repeated := sorted({label for label in listed if listed.count(label) > 1}):
        raise ValueError(f"{format_names(repeated)} is in more than one of groups and reference. Give each label once.")
    if len(labels_by_group) == 1 and control is None:
        control = "rest" if "rest" not in labels_by_group else "all others"
        labels_by_group[control] = [label for label in labels if label not in listed]
    if len(labels_by_group) < 2 or not all(labels_by_group.values()):
        raise ValueError(f"groups={groups!r} and reference={reference!r} leave no label of {factor!r} to compare with.")
    return ContrastSpec(factor, labels_by_group, control)


def _normalize_labels(labels: Any) -> list[str]:
    return list(dict.fromkeys(map(str, sorted(labels, key=str) if isinstance(labels, set) else as_list(labels))))


def _find_factor(result: Result, listed: list[str], factor: str | None) -> tuple[str, list[str]]:
    """Return the one compared factor that has all these labels, and its labels."""
    factors = {
        name: labels for name, labels in result.fit.combinations.labels.items() if name != result.settings.within
    }
    if factor is not None:
        check_choice("factor", factor, factors)
        factors = {factor: factors[factor]}
    known = [label for labels in factors.values() for label in labels]
    if unknown := set(listed).difference(known):
        raise build_unknown_name_error("label", min(unknown), known)
    candidates = [name for name, labels in factors.items() if set(listed) <= set(labels)]
    if len(candidates) != 1:
        problem = (
            f"are labels of {format_names(candidates)}. Choose one with factor="
            if candidates
            else "are not of one factor"
        )
        raise ValueError(f"{format_names(listed)} {problem}.")
    return candidates[0], factors[candidates[0]]
