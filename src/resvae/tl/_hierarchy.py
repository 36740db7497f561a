"""A tree of the labels, with markers at every level."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from mudata import MuData
from pandas.api.types import union_categoricals

from resvae._data.modalities import Data, Names, get_modalities, get_obs_column, match_cells
from resvae._docs import document_parameters
from resvae._inference.contrasts import ContrastSpec, build_contrast_matrix, expand_specs_by_level
from resvae._inference.label_test import LabelTester, ModalityFit
from resvae._inference.label_tree import LabelTree, build_label_tree
from resvae._messages import check_choice, format_names, warn
from resvae._stats.tree import Verdict
from resvae._storage.labels import get_current_labels
from resvae._storage.result import Result
from resvae._storage.results import check_key, read_results, write_results
from resvae._storage.tables import drop_table, write_table

from ._paired_labels import group_paired_modalities
from ._parents import read_parents_from_column, read_parents_from_dict


@document_parameters
def hierarchy(
    data: Data,
    parents: str | Mapping[Any, Any] | None = None,
    *,
    factor: str | None = None,
    modality: Names = None,
    key: str = "resvae",
    key_added: str = "resvae_hierarchy",
) -> None:
    """Arrange the labels in a tree, find each node's markers against its siblings, and test the splits.

    Each label is tested against its nearest neighbour, under the design of the run: within the levels of `within` and
    of other factors, adjusted for batches, and with samples as the replicates. The verdict is one of these:

    `"supported"`
        The two differ by more than a clustering can make out of noise, and the samples confirm it.
    `"merged"`
        They have hardly any markers against each other, and enough cells to rule out a large difference.
    `"too few cells to tell"`
        Neither can be shown with these cells and their counts. The labels stay apart.
    `"too few samples to tell"`
        The cells differ, but the difference may be one between samples. The labels stay apart.

    The tool works from the stored fit: it trains nothing and does not read the matrix.

    Parameters
    ----------
    {data}
    parents
        Your own tree: an `obs` column of coarser labels, or a dict, either as `{"T": ["CD4", "CD8"]}` or as
        `{"CD4": "T", "CD8": "T"}`. In a dict, a parent may have a parent. A label without one hangs from the root.
        `None` joins the labels by the correlation of their decoded profiles.
    factor
        After a run on several factors: the one whose labels to arrange.
    modality
        For a MuData: a name or several. `None` takes all that ran. Modalities that share their cells get one tree, in
        which a split is supported if any of them supports it. Other modalities get a tree each.
    {key}
    key_added
        Where the result and the merged labels go.

    Returns
    -------
    Writes these slots of the AnnData, or of each modality:

    `uns[key_added]`
        A result like that of :func:`ensemble`, with a group for each node. Getters, plots, enrichment and exports
        read it through `key=`. A new run under `key` drops it. A learnt tree keeps its 100 longest internal branches.
        With more than 100 labels, those that are merged share one group.
    `uns["resvae_tables"]`
        For `rv.get.table(data, "hierarchy", key=key_added)`, a row for each `node` below the root, with its `parent`,
        whether it is a `leaf`, its `n_labels` and `n_cells`, the `verdict` on the split from its siblings, and whether
        that is `supported`. Where a node was tested, `separation` is its difference from the `nearest` group divided
        by the most that noise allows, and must exceed 1. A node is named by its labels, or numbered if they are many.
    `obs[key_added]`
        The labels after merging. A merged label is named by all of its members, or by your own parent for them.
        For a tree of paired modalities, the MuData's own `obs` gets this column too.

    Examples
    --------
    >>> import numpy as np, resvae as rv
    >>> adata = rv.datasets.planted_markers((100, 60, 60), n_genes=400)
    >>> halves = np.resize(["a", "b"], adata.n_obs)
    >>> adata.obs["cluster"] = np.where(adata.obs["cell_type"] == "type0", halves, adata.obs["cell_type"])
    >>> rv.tl.ensemble(adata, "cluster", n_members=3, config=rv.Config.linear())
    >>> rv.tl.hierarchy(adata)
    >>> rv.get.table(adata, "hierarchy", key="resvae_hierarchy").query("verdict == 'merged'")["node"].tolist()
    ['a', 'b']
    >>> adata.obs["resvae_hierarchy"].cat.categories.tolist()
    ['a + b', 'type1', 'type2']
    """
    check_key(data, key_added)
    if not (parents is None or isinstance(parents, str | Mapping)):
        raise TypeError(f"parents must be the name of an obs column, a dict or None, not a {type(parents).__name__}.")
    if key_added == key:
        raise ValueError(f"key_added={key_added!r} would overwrite the fit that it is read from. Choose another.")
    results = read_results(data, key, modality)
    if any(key_added in (parents, *result.settings.columns.values()) for result in results.values()):
        raise ValueError(f"key_added={key_added!r} would overwrite the labels in obs. Choose another.")
    factors = {name: _choose_factor(result, factor) for name, result in results.items()}
    cell_labels = {name: get_current_labels(data, name, result, factors[name]) for name, result in results.items()}

    trees: dict[str | None, LabelTree] = {}
    paired = group_paired_modalities(data, cell_labels)
    for names in paired:
        fits = [ModalityFit(results[name].fit, results[name].settings.within) for name in names]
        tester = LabelTester(fits, factors[names[0]])
        ancestors = read_parents_from_dict(parents, tester.labels) if isinstance(parents, Mapping) else None
        if isinstance(parents, str):
            column = get_obs_column(data, names[0], parents)
            ancestors = read_parents_from_column(cell_labels[names[0]], column, tester.labels)
        trees |= dict.fromkeys(names, build_label_tree(tester, ancestors))
    node_results = {name: _find_node_markers(results[name], tree) for name, tree in trees.items()}
    merged = {name: _merge_labels(tree, cell_labels[name]) for name, tree in trees.items()}

    for name in trees:
        drop_table(data, key_added, "hierarchy", name)
    write_results(data, key_added, node_results, fit_of=key)
    for names in paired:
        table, settings = _build_table(trees[names[0]]), {"factor": factors[names[0]], "learnt": parents is None}
        for name in names:
            location: dict[str, Any] = {
                "modality": name,
                "linked_modality": [other for other in names if other != name],
            }
            write_table(data, key_added, "hierarchy", table, settings=settings, uses_sets=False, **location)
            get_modalities(data)[name].obs[key_added] = merged[name]
    if isinstance(data, MuData):
        if len(names := max(paired, key=len)) > 1:
            data.obs[key_added] = _align_to_mudata(data, {str(name): merged[name] for name in names})
        elif key_added in data.obs:  # the partition of an earlier call, which this call has replaced
            del data.obs[key_added]


def _choose_factor(result: Result, factor: str | None) -> str:
    factors = [name for name in result.fit.combinations.labels if name != result.settings.within]
    if factor is None and len(factors) > 1:
        raise ValueError(f"This run has the factors {format_names(factors)}. Choose one with factor=.")
    check_choice("factor", factor or factors[0], factors)
    return factor or factors[0]


def _find_node_markers(result: Result, tree: LabelTree) -> Result:
    """Return a result with a group for each node."""
    combinations = result.fit.combinations
    specs = _drop_confounded_specs(result, tree.build_specs(set(combinations.labels[tree.factor])))
    nodes = result.evaluate_contrasts(expand_specs_by_level(specs, combinations, result.settings.within))
    # The reference of an only child is not a control.
    return replace(nodes, settings=replace(nodes.settings, reference={}))


def _drop_confounded_specs(result: Result, specs: list[ContrastSpec]) -> list[ContrastSpec]:
    """Return the contrasts that the design can estimate, and warn about the nodes of the others."""
    fit = result.fit
    if len(fit.combinations.labels) == 1 and not fit.model.offsets.size:
        return specs
    estimable: list[ContrastSpec] = []
    confounded = []
    for spec in specs:
        try:
            build_contrast_matrix(spec, fit.combinations, fit.n_cells, fit.model, result.settings.within)
        except ValueError:
            if spec is specs[-1] and not estimable:
                raise
            confounded += [name for name in spec.groups if name != spec.reference]
        else:
            estimable.append(spec)
    if confounded:
        warn(
            f"The nodes {format_names(confounded)} get no markers: they are confounded with another factor or a batch."
        )
    return estimable


def _merge_labels(tree: LabelTree, cell_labels: pd.Categorical) -> pd.Categorical:
    """Return each cell's label after merging. The order stays, and so do labels that were left out of the run."""
    name_of = {tree.labels[label]: name for name, part in tree.merged.items() for label in part}
    codes, names = pd.factorize(cell_labels.categories.map(lambda label: name_of.get(label, label)))
    return pd.Categorical.from_codes(np.append(codes, -1)[cell_labels.codes], names)


def _align_to_mudata(data: MuData, labels: dict[str, pd.Categorical]) -> pd.Categorical:
    """Return the label of each cell of the MuData, from any modality that labels it."""
    categories = union_categoricals(list(labels.values())).categories
    codes = np.full(data.n_obs, -1)
    for name, own in labels.items():
        own_codes = np.append(own.set_categories(categories).codes, -1)
        codes = np.maximum(codes, own_codes[match_cells(data.mod[name].obs_names, data.obs_names)])
    return pd.Categorical.from_codes(codes, categories)


def _build_table(tree: LabelTree) -> pd.DataFrame:
    nodes = list(tree.root.iterate_preorder())
    parent_of = {child: node.name for node in nodes for child in node.children}
    name_of = {tuple(sorted(node.labels)): node.name for node in nodes}
    name_of |= {part: name for name, part in tree.merged.items()}
    return pd.DataFrame(
        {
            "node": node.name,
            "parent": parent_of[node],
            "supported": node.outcome.verdict is Verdict.SUPPORTED,
            "verdict": node.outcome.verdict.value,
            "nearest": name_of.get(node.outcome.nearest, ""),
            "separation": node.outcome.separation,
            "leaf": not node.children,
            "n_labels": len(node.labels),
            "n_cells": round(tree.n_cells[node.labels].sum()),
        }
        for node in nodes[1:]
    )
