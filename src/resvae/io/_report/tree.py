"""The tree of a factor's labels, as nested branches that the page draws as a list."""

from __future__ import annotations

from dataclasses import dataclass, field

import pandas as pd

from resvae._data.modalities import get_modalities
from resvae._inference.label_test import LabelTester, ModalityFit
from resvae._inference.label_tree import build_label_tree, get_verdicts
from resvae._stats.tree import Node, Verdict
from resvae._storage.schema import is_result
from resvae._storage.tables import list_table_names, read_table

from .section import Section

_MIN_LABELS, _MAX_LABELS = 3, 100  # fewer labels make no tree, and a tree of more is not legible


@dataclass(frozen=True)
class Branch:
    """A leaf or an internal node. An internal node has a name only if the user gave it one."""

    name: str
    verdict: str
    children: list[Branch] = field(default_factory=list)

    @property
    def verdicts(self) -> set[str]:
        """The verdicts on all splits below this node."""
        return {verdict for child in self.children for verdict in (child.verdict, *child.verdicts)}


def read_stored_tree(section: Section, key: str) -> pd.DataFrame | None:
    """Return the table of `rv.tl.hierarchy` under `key`, if there is one for the section's factor."""
    if "hierarchy" not in list_table_names(section.data, key, section.modality):
        return None
    table = read_table(section.data, key, "hierarchy", section.modality)
    return table if table.attrs.get("factor") == section.factor else None


def build_report_tree(section: Section) -> Branch | None:
    """Return the stored tree of the run. Without one, learn it if each label was compared with all the others."""
    uns = get_modalities(section.data, section.modality)[section.modality].uns
    derived = [key for key, entry in uns.items() if is_result(entry) and entry.get("fit_of") == section.key]
    for key in derived:
        if (table := read_stored_tree(section, key)) is not None:
            return _convert_table(table)
    result, spec = section.result, section.specs[0]
    if not result.specs or spec.reference is not None or result.levels:
        return None
    labels = result.fit.combinations.labels[section.factor]
    if spec.groups != {label: [label] for label in labels} or not _MIN_LABELS <= len(labels) <= _MAX_LABELS:
        return None
    return _convert_node(build_label_tree(LabelTester([ModalityFit(result.fit, None)], section.factor)).root)


def _convert_node(node: Node) -> Branch:
    name = "" if node.children else str(node.name)
    return Branch(name, node.outcome.verdict.value, list(map(_convert_node, node.children)))


def _convert_table(table: pd.DataFrame) -> Branch:
    branches = {table["parent"][0]: (root := Branch("", Verdict.SUPPORTED))}
    for row in table.assign(verdict=get_verdicts(table)).itertuples():  # parents come before their children
        branches[row.node] = Branch(row.node if row.leaf or not table.attrs["learnt"] else "", row.verdict)
        branches[row.parent].children.append(branches[row.node])
    return root
