"""How good the ranked lists are, beside Wilcoxon's, COSG's and fold change's. docs/benchmarks.md has the metrics."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, cleaned, halves, logged, parser, show
from peers import PEERS, label_means, resvae
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import resvae as rv

MATRICES = [
    "pbmc3k",
    "kang_ifnb",
    "pbmc_facs_zheng",
    "pancreas_endocrinogenesis",
    "pancreas_baron_human",
    "pancreas_grun",
    "paul15",
    "brain_zeisel",
    "multiome_snare_cortex:rna",
    "multiome_snare_cortex:atac",
    "multiome_scicar_a549:rna",
    "multiome_scicar_a549:atac",
    "atac_bmmc_granja",
    "atac_hsc_buenrostro",
]


def types_by_label(source, name):
    return json.loads((Path(__file__).parent / f"labels/{source}_types_by_label.json").read_text()).get(name, {})


def known_markers(name):
    """Return PanglaoDB's genes for each label."""
    if not (types := types_by_label("panglaodb", name)):
        return {}
    table = pd.read_csv(DATA / "ref/panglaodb_markers_27_Mar_2020.tsv.gz", sep="\t")
    symbols = table["official gene symbol"].str.upper()
    return {label: set(symbols[table["cell type"].isin(listed)]) for label, listed in types.items()}


def highest_in_bulk(name):
    """Return the label whose sorted cells have the most of each gene in the Human Protein Atlas."""
    if not (types := types_by_label("hpa", name)):
        return pd.Series()
    table = pd.read_csv(DATA / "ref/hpa_blood_rna.tsv.gz", sep="\t").groupby("feature").mean()
    levels = pd.DataFrame({label: table[listed].mean(axis=1) for label, listed in types.items()})
    return levels.idxmax(axis=1).where(levels.max(axis=1) > 0, "")


class Judge:
    """Scores the lists from half A in half B."""

    def __init__(self, name, a, b):
        self.log_a, self.log_b = logged(a), logged(b)
        self.values_a, self.values_b = self.log_a.X.tocsc(), self.log_b.X.tocsc()
        self.known, self.bulk = known_markers(name), highest_in_bulk(name)
        self.highest = label_means(b, self.log_b.X.expm1()).idxmax()
        log_means = label_means(b, self.log_b.X)
        self.on_target = (log_means / log_means.sum()).fillna(0)
        roots = label_means(a, a.X.sqrt())
        roots = np.sqrt(roots.div(roots.sum(axis=1), axis=0))
        roots = roots[roots.var().nlargest(1000).index]
        distances = cdist(roots, roots) + np.diag(np.full(len(roots), np.inf))
        self.nearest = dict(zip(roots.index, roots.index[distances.argmin(axis=1)], strict=True))

    def columns(self, values, features):
        return values[:, self.log_a.var_names.get_indexer(features)].toarray()

    def near(self, label, features):
        labels, summed = self.log_b.obs["cell_type"], self.columns(self.values_b, features).sum(axis=1)
        inside, outside = summed[labels == label], summed[labels == self.nearest[label]]
        return (rankdata(np.r_[inside, outside])[: len(inside)].mean() - (len(inside) + 1) / 2) / len(outside)

    def f1(self, panel):
        classifier = LogisticRegression(class_weight="balanced", max_iter=1000)
        classifier.fit(self.columns(self.values_a, panel), self.log_a.obs["cell_type"])
        predicted = classifier.predict(self.columns(self.values_b, panel))
        return f1_score(self.log_b.obs["cell_type"], predicted, average="macro")

    def score(self, top_a, top_b, *, with_f1=True):
        in_bulk = [label for label in top_a if label in set(self.bulk)]
        by_label = {
            "own": [(self.highest[top_a[label][:10]] == label).mean() for label in top_a],
            "near": [self.near(label, top_a[label][:10]) for label in top_a],
            "f1": [self.f1(pd.unique(top_a.head(5).to_numpy().ravel()))] if with_f1 else [],
            "bulk": [(self.bulk.reindex(top_a[label][:20]).dropna() == label).mean() for label in in_bulk],
            "on_target": [self.on_target.loc[label, top_a[label][:20]].mean() for label in top_a],
            "repeat": [top_a[label].isin(top_b[label]).mean() for label in top_a],
            "known": [
                top_a[label][:20].str.upper().isin(self.known[label]).mean() for label in self.known.keys() & top_a
            ],
        }
        return {metric: np.mean(values) if values else np.nan for metric, values in by_label.items()}


def scorecard(names, methods, splits):
    rows = []
    for name in names:
        adata = cleaned(name)
        for split in splits:
            a, b = halves(adata, split)
            judge = Judge(name, a, b)
            rows += [
                {"data": name, "method": method, **judge.score(rank(a), rank(b))} for method, rank in methods.items()
            ]
    return pd.DataFrame(rows).groupby(["data", "method"], sort=False).mean()


if __name__ == "__main__":
    arguments = parser(__doc__, MATRICES)
    arguments.add_argument("--paper", action="store_true", help="add three members of Config.paper(), which is slow")
    arguments.add_argument("--splits", type=int, nargs="+", default=[30, 31, 32], help="seeds of the halves")
    options = arguments.parse_args()
    methods = {"resvae": resvae, "linear": lambda adata: resvae(adata, config=rv.Config.linear()), **PEERS}
    if options.paper:
        methods["paper"] = lambda adata: resvae(adata, config=rv.Config.paper(), n_members=3)
    table = scorecard(options.data, methods, options.splits)
    show(table)
    means = table.groupby("method", sort=False).mean()
    means.loc["resvae / best peer"] = means.loc["resvae"] / means.loc[list(PEERS)].max()
    show(means)
