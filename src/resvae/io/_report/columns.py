"""The columns of the page's tables, in their order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Column:
    """How a column is headed, formatted and explained."""

    title: str
    kind: Literal["text", "flag", "count", "number", "percent", "p"]
    meaning: str


COLUMNS = {
    "feature": Column("Feature", "text", "The gene, peak or protein."),
    "term": Column("Term", "text", "The gene set or motif."),
    "cell": Column("Cell", "text", "The cell's name or barcode."),
    "program": Column("Program", "text", "Features that rise together in some of the cells."),
    "linked_gene": Column("Gene", "text", "The gene whose expression follows the peak's accessibility."),
    "peak": Column("Peak", "text", "The peak that is linked to the gene."),
    "regulator": Column("Transcription factor", "text", "It is expressed in the label, and its motif is active there."),
    "group": Column("Label", "text", "The group of cells that the row is about."),
    "reason": Column("Why not selected", "text", "The first criterion of the selection that the feature fails."),
    "motif": Column("Motif", "text", "The sequence that a transcription factor binds."),
    "gene": Column("Nearest gene", "text", "The gene that starts closest to the peak. The peak may act on another."),
    "distance": Column("Distance", "count", "From that gene's start to the peak, in bases. It is negative upstream."),
    "rank": Column("Rank", "count", "The position among all features, selected or not. 1 is the best."),
    "n_levels_selected": Column("Selected in", "count", "The number of levels, such as cell types, that select it."),
    "levels": Column("Levels", "text", "The levels that select the feature."),
    "is_shared": Column("Shared", "flag", "Whether the feature is in the shared response."),
    "specific": Column("Specific", "flag", "Whether the response is strongest here, and significantly so."),
    "log2fc_largest": Column("Largest log2 fold change", "number", "Among the levels that select the feature."),
    "log2fc": Column(
        "log2 fold change",
        "number",
        "The label's mean level over that of the cells it was compared with. 1 is twice as high, and 3 is eight times.",
    ),
    "pct_in": Column("% in label", "percent", "The percentage of the label's cells in which the feature was detected."),
    "pct_out": Column("% in others", "percent", "The same percentage in the cells that the label was compared with."),
    "rival": Column("Rival", "text", "The other label in which the feature is highest."),
    "log2fc_rival": Column(
        "log2 over rival",
        "number",
        "The log2 fold change against the rival alone. Near 0 or below, the feature does not tell the two apart.",
    ),
    "confidence": Column(
        "Confidence",
        "percent",
        "The percentage of the members that select the feature. Near 100%, it does not rest on a few cells or samples.",
    ),
    "sample_agreement": Column(
        "Samples agreeing", "percent", "The percentage of the samples in which the difference goes this way."
    ),
    "pval_adj": Column(
        "Adjusted p", "p", "The p-value, corrected for the number of tests. It measures evidence, not size."
    ),
    "log2fc_decoded": Column(
        "Decoded log2 fold change", "number", "The members' estimate, which discounts rare counts. Selection uses it."
    ),
    "weight": Column(
        "Weight", "number", "The members' score, which sets the rank. It is high for a large and consistent difference."
    ),
    "overlap": Column("Overlap", "count", "How many of the label's selected features belong to the term."),
    "fold": Column("Fold enrichment", "number", "The overlap, divided by what chance would give."),
    "genes": Column("Genes", "text", "The genes behind the overlap, best first."),
    "link_score": Column("Link score", "number", "The correlation of the gene and the peak that the model explains."),
    "holds_within": Column("Holds within labels", "flag", "Whether they also correlate among the cells of one label."),
    "activity": Column(
        "Motif activity", "number", "The mean z-score of the accessibility of the peaks with the motif."
    ),
    "top_features": Column("Top features", "text", "The program's best features."),
    "program_confidence": Column("Found again", "percent", "The percentage of the members that find the program."),
    "active_fraction": Column("% of cells active", "percent", "The percentage of the cells that use the program."),
    "holds_across_samples": Column("Holds across samples", "flag", "Whether several samples have the program."),
    "status": Column("Status", "text", "Whether the cell is mislabeled, or a mixture such as a doublet."),
    "label_score": Column(
        "Label score", "number", "Near 1 for a typical cell, and near 0 without the label's features."
    ),
    "mislabeled": Column(
        "% mislabeled", "percent", "The label's cells that have the features of another label instead."
    ),
    "mixed": Column("% mixed", "percent", "The label's cells that are doublets, or lie between two labels."),
    "resembles": Column("Resembles", "text", "The label whose features the doubtful cells, or the program, have."),
    "n_cells": Column("Cells", "count", "The number of cells with the label."),
    "replicates": Column("Replicates", "text", "What the test took as independent."),
    "n_selected": Column("Selected", "count", "The size of the set."),
    "mean_confidence": Column("Mean confidence", "percent", "The average confidence over the set."),
    "min_member_set_size": Column("Smallest member's set", "count", "The fewest features that any one member selects."),
    "max_member_set_size": Column("Largest member's set", "count", "The most features that any one member selects."),
    "identifier": Column("Identifier", "text", "The feature's name in the data, if the table shows its gene symbol."),
}
