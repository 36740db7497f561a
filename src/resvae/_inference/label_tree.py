"""The tree of a factor's labels, with a verdict on each split and a name for each node."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd

from resvae._stats.tree import Node, Verdict, build_given_tree, build_learnt_tree, merge_siblings

from .contrasts import ContrastSpec
from .label_test import MIN_CELLS_TO_MERGE, LabelTester

_MAX_NAME_LENGTH = 60  # characters; a branch whose list of labels is longer is numbered, unless they are merged
_MAX_LABELS_WITH_ALL_MARKERS = 100  # merged labels have hardly any markers, and their rankings cost the most time
_MAX_TINY_FRACTION = 1 / 3  # of the labels; a clustering of noise makes hardly any cluster below MIN_CELLS_TO_MERGE


@dataclass(frozen=True)
class LabelTree:
    """A tree in which every node has a unique name."""

    factor: str
    labels: list[str]
    n_cells: np.ndarray
    root: Node
    merged: dict[str, tuple[int, ...]]
    """The partition of the labels after merging, by name."""

    def build_specs(self, labels: Collection[str]) -> list[ContrastSpec]:
        """Compare each node with its siblings, using only `labels`. An only child takes the siblings of its parent."""
        specs = []
        names = np.array([label if label in labels else None for label in self.labels], object)
        relatives: dict[Node, list[int]] = {}
        is_large = len(self.labels) > _MAX_LABELS_WITH_ALL_MARKERS
        for node in self.root.iterate_preorder():
            is_merged = all(child.outcome.verdict is Verdict.MERGED and not child.children for child in node.children)
            if is_large and is_merged and node is not self.root:
                continue
            indices, reference = {str(child.name): child.labels for child in node.children}, None
            if len(indices) == 1:
                reference = f"not {node.children[0].name}"
                indices[reference] = list(set(relatives[node]).difference(node.labels))
            relatives |= dict.fromkeys(node.children, node.labels if reference is None else relatives[node])
            groups = {
                name: [label for label in names[sorted(own)] if label is not None] for name, own in indices.items()
            }
            if len(groups := {name: members for name, members in groups.items() if members}) > 1:
                specs.append(ContrastSpec(self.factor, groups, reference))
        return specs


def build_label_tree(tester: LabelTester, ancestors: Sequence[Sequence[str]] | None = None) -> LabelTree:
    """Learn the tree, or take each label's `ancestors` from the root down, and test its splits.

    If no split is supported, nothing shows that the data hold more than one type. The labels are then merged if all of
    them together pass the lenient test, as the many small clusters of a single type do.
    """
    groups, paths = tester.groups, [()] * len(tester.labels) if ancestors is None else ancestors
    n_cells = np.array([group.n_cells for group in groups])
    root = build_given_tree(paths)
    partition = merge_siblings(root, groups, tester.test_split)
    verdicts = {outcome.verdict for outcome in partition.values()}
    if (
        len(partition) > 1
        and verdicts == {Verdict.TOO_FEW_CELLS}
        and np.mean(n_cells < MIN_CELLS_TO_MERGE) < _MAX_TINY_FRACTION
    ):
        other_root = build_given_tree(paths)
        if len(single := merge_siblings(other_root, groups, tester.test_split_leniently)) == 1:
            root, partition = other_root, single
    if ancestors is None:
        root = build_learnt_tree(root.children, partition, groups, tester.test_split)
    return LabelTree(tester.factor, tester.labels, n_cells, root, _name_nodes(root, partition, tester.labels))


def get_verdicts(table: pd.DataFrame) -> pd.Series:
    """Return the verdicts in a stored table of nodes. Release 0.2 stored none, and merged every unsupported split."""
    if "verdict" in table:
        return table["verdict"]
    return table["supported"].map({True: Verdict.SUPPORTED.value, False: Verdict.MERGED.value})


def _name_nodes(root: Node, partition: Collection[tuple[int, ...]], labels: list[str]) -> dict[str, tuple[int, ...]]:
    """Name the nodes that the user has not named, and return the parts of `partition` by name."""
    taken, numbers = set(labels), count(1)

    def make_unique(name: str) -> str:
        while name in taken:
            name += " (all)"
        taken.add(name)
        return name

    def join_labels(indices: tuple[int, ...]) -> str:
        return " + ".join([labels[index] for index in indices])

    name_of: dict[tuple[int, ...], str] = {}
    for node in reversed(list(root.iterate_preorder())):
        indices = tuple(sorted(node.labels))
        if len(node.children) == 1 and node.name == node.children[0].name:
            node.children = node.children[0].children
        elif not node.children:
            node.name = labels[indices[0]]
        elif node.name is not None:
            node.name = make_unique(node.name)
        elif node is root:
            node.name = make_unique("all labels")
            continue  # labels that are all merged are listed like any others
        elif len(name := join_labels(indices)) <= _MAX_NAME_LENGTH or indices in partition:
            node.name = make_unique(name)
        else:
            node.name = make_unique(f"node {next(numbers)} ({len(indices)} labels)")
        name_of[indices] = str(node.name)
    name_of |= {(index,): label for index, label in enumerate(labels)}
    return {name_of.get(part) or make_unique(join_labels(part)): part for part in partition}
