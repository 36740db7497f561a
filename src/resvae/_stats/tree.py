"""Trees of labels: building them, and merging the siblings that a test finds to be the same."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import reduce
from heapq import nlargest
from operator import add
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from .separation import Moments

_MAX_DISTANCE = 2.5  # above any value of one minus a correlation
_MAX_BRANCHES = 100  # internal nodes of a learnt tree; each costs as much time and memory as a label
_MAX_NEIGHBOURS = 3  # that a group is tested against, so that small labels do not hide its other half


class Verdict(StrEnum):
    """The outcome of the test between two groups of cells."""

    SUPPORTED = "supported"
    MERGED = "merged"
    TOO_FEW_CELLS = "too few cells to tell"
    TOO_FEW_SAMPLES = "too few samples to tell"


@dataclass(frozen=True)
class CellGroup:
    """The cells of some labels. Adding two groups pools their cells."""

    labels: tuple[int, ...]
    n_cells: float
    profile: np.ndarray
    """The centred log profile, by which neighbours are found."""
    moments: Mapping[Any, Moments]
    """By block of the design. Only the test interprets the keys."""

    def __add__(self, other: CellGroup) -> CellGroup:
        n_cells, moments = self.n_cells + other.n_cells, dict(self.moments)
        for block, added in other.moments.items():
            moments[block] = moments[block] + added if block in moments else added
        profile = self.profile + (other.profile - self.profile) * (other.n_cells / n_cells)
        return CellGroup(tuple(sorted(self.labels + other.labels)), n_cells, profile, moments)


SplitTest = Callable[[CellGroup, CellGroup], tuple[Verdict, float]]
"""Returns the verdict on two groups, and their separation."""


@dataclass(frozen=True)
class Outcome:
    """A node's test against its nearest sibling. A node that needed no test is supported."""

    verdict: Verdict = Verdict.SUPPORTED
    separation: float = np.nan
    nearest: tuple[int, ...] = ()
    """The labels that the node was tested against, unless it was merged with them."""


@dataclass(eq=False)
class Node:
    """A label, or the labels below a branch. Labels are indices."""

    labels: list[int]
    children: list[Node] = field(default_factory=list)
    name: str | None = None
    outcome: Outcome = field(default_factory=Outcome)

    def iterate_preorder(self) -> Iterator[Node]:
        """Yield this node and its descendants, each before its children."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children)


def build_given_tree(ancestors: Sequence[Sequence[str]]) -> Node:
    """Return the tree in which each label has these ancestors, from the root down."""
    root = Node([])
    nodes: dict[Hashable, Node] = {(): root}
    for label, path in enumerate(map(tuple, ancestors)):
        for depth in range(len(path) + 1):
            if path[:depth] not in nodes:
                nodes[path[:depth]] = Node([], name=path[depth - 1])
                nodes[path[: depth - 1]].children.append(nodes[path[:depth]])
            nodes[path[:depth]].labels.append(label)
        nodes[path].children.append(Node([label]))
    while len(root.children) == 1:
        root = root.children[0]
    return root


def merge_siblings(root: Node, groups: Sequence[CellGroup], test: SplitTest) -> dict[tuple[int, ...], Outcome]:
    """Set the outcome of each node of a given tree, and return the labels of each part that remains after merging."""
    pooled: dict[Node, CellGroup] = {}
    uniform: set[Node] = set()  # nodes whose labels are all merged; merging any other node would lose a split
    partition: dict[tuple[int, ...], Outcome] = {}
    for node in reversed(list(root.iterate_preorder())):
        if not node.children:
            pooled[node] = groups[node.labels[0]]
            uniform.add(node)
            continue
        siblings = [pooled.pop(child) for child in node.children]
        pooled[node], parts = reduce(add, siblings), {}
        outcomes, clusters = _merge_neighbours(siblings, test)
        for indices, outcome in clusters:
            mergeable = [node.children[index] for index in indices if node.children[index] in uniform]
            for index in indices:
                child = node.children[index]
                child.outcome = outcomes[index]
                if len(indices) > 1 and (child not in uniform or len(mergeable) < 2):
                    child.outcome = replace(child.outcome, verdict=Verdict.TOO_FEW_CELLS)
            if mergeable:
                parts[tuple(sorted(label for child in mergeable for label in child.labels))] = outcome
        if node is not root and list(map(len, parts)) == [len(node.labels)]:
            uniform.add(node)
        else:
            partition |= parts
    for node in root.iterate_preorder():
        if len(node.children) == 1:
            node.children[0].outcome = node.outcome
    return dict(sorted(partition.items()))


def _merge_neighbours(
    siblings: list[CellGroup], test: SplitTest
) -> tuple[list[Outcome], list[tuple[list[int], Outcome]]]:
    """Merge groups with their neighbours until no test says so.

    Return each sibling's last test as a group of its own, and the indices and the outcome of each final cluster.
    """
    groups = dict(enumerate(siblings))
    members = {index: [index] for index in groups}
    cluster_of = np.arange(len(siblings))
    own_outcomes, outcomes = [Outcome()] * len(siblings), dict.fromkeys(groups, Outcome())
    while len(groups) > 1:
        indices, changed = np.array(list(groups)), set()
        distances = compute_distances(np.array([group.profile for group in groups.values()]))
        np.fill_diagonal(distances, np.inf)
        for row in np.argsort(distances.min(axis=1), kind="stable"):
            if (a := indices[row]) in changed:
                continue
            neighbours = np.argsort(distances[row], kind="stable")[: min(_MAX_NEIGHBOURS, len(indices) - 1)]
            for rank, b in enumerate(cluster_of[indices[neighbours]]):
                verdict, separation = test(groups[a], groups[b])
                if verdict is Verdict.MERGED:
                    for index in (a, b):
                        if len(members[index]) == 1:
                            own_outcomes[index] = Outcome(verdict, separation)
                    groups[b] += groups.pop(a)
                    cluster_of[members[a]] = b
                    members[b] += members.pop(a)
                    changed |= {a, b}
                    break
                if rank == 0:
                    outcomes[a] = Outcome(verdict, separation, groups[b].labels)
                    if len(members[a]) == 1:
                        own_outcomes[a] = outcomes[a]
                if verdict is Verdict.SUPPORTED or groups[b].n_cells >= groups[a].n_cells:
                    break
        if not changed:
            break
    return own_outcomes, [(members[index], outcomes[index]) for index in groups]


def build_learnt_tree(
    leaves: list[Node], partition: Mapping[tuple[int, ...], Outcome], groups: Sequence[CellGroup], test: SplitTest
) -> Node:
    """Join the leaves by average linkage of their profiles' correlation, each part of `partition` first.

    A node above the parts is supported if all parts on one side of its split are. Otherwise both sides are tested.
    The order in which a part's labels join is noise, so they all become children of one node. A tree of many labels
    keeps only the internal nodes with the longest branches.
    """
    part_of = np.empty(len(leaves), int)
    for index, labels in enumerate(partition):
        part_of[list(labels)] = index
    distances = compute_distances(np.array([group.profile for group in groups]))
    distances += (_MAX_DISTANCE + 1) * (part_of[:, None] != part_of)
    outcomes = list(partition.values())
    is_supported = np.array([outcome.verdict is Verdict.SUPPORTED for outcome in outcomes])[part_of]
    nodes, pooled, heights = list(leaves), dict(zip(leaves, groups, strict=True)), dict.fromkeys(leaves, 0.0)
    kept, branch_lengths = set(leaves), {}
    for *pair, height, _ in linkage(squareform(distances, checks=False), "average"):
        children = [nodes[int(index)] for index in pair]
        nodes.append(parent := Node(children[0].labels + children[1].labels, children))
        first, second = (pooled.pop(child) for child in children)
        pooled[parent], heights[parent] = first + second, height
        for child, sibling in zip(children, (second, first), strict=True):
            if not child.children or height <= _MAX_DISTANCE:
                continue
            if heights[child] <= _MAX_DISTANCE:
                child.outcome = outcomes[part_of[child.labels[0]]]
                kept.add(child)
                continue
            branch_lengths[child] = height - heights[child]
            if not any(is_supported[side.labels].all() for side in children):
                verdict, separation = test(first, second)
                verdict = Verdict.TOO_FEW_CELLS if verdict is Verdict.MERGED else verdict
                child.outcome = Outcome(verdict, separation, sibling.labels)
    kept.update(nlargest(_MAX_BRANCHES, branch_lengths, key=branch_lengths.__getitem__))
    for node in nodes:  # children come before their parents
        children = [own for child in node.children for own in ([child] if child in kept else child.children)]
        node.children = sorted(children, key=lambda child: (len(child.labels), min(child.labels)))
    return nodes[-1]


def compute_distances(profiles: np.ndarray) -> np.ndarray:
    """Return one minus the correlation of each pair of rows. A constant row has a correlation of 0."""
    centred = profiles - profiles.mean(axis=1, keepdims=True)
    centred /= np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-30)
    return np.maximum(1 - centred @ centred.T, 0)
