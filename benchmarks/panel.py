"""How well a panel tells the labels apart, beside the peers' top lists, and NS-Forest if that is installed.

Half of the cells choose the features and train a class-balanced logistic regression. The score is its macro F1 on the
other half.
"""

import contextlib
import io
import tempfile
from importlib.util import find_spec

import pandas as pd
from common import cleaned, halves, logged, run_parts, seconds
from peers import PEERS, resvae
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import resvae as rv

DATASETS = [
    "pbmc3k",
    "kang_ifnb",
    "pbmc_facs_zheng",
    "pancreas_endocrinogenesis",
    "pancreas_baron_human",
    "paul15",
    "multiome_snare_cortex:rna",
]
FEATURES_PER_LABEL = 2


def compute_macro_f1(first, second, features):
    train, test = (adata[:, list(features)].X.toarray() for adata in (first, second))
    model = LogisticRegression(class_weight="balanced", max_iter=1000).fit(train, first.obs["cell_type"])
    return f1_score(second.obs["cell_type"], model.predict(test), average="macro")


def choose_panel(adata, size):
    rv.tl.panel(adata, size)
    return rv.get.table(adata, "panel")


def top_lists(names):
    """Read each list rank by rank until it has as many distinct features as the panel."""
    for name in names:
        first, second = halves(cleaned(name), 0)
        size, logs = FEATURES_PER_LABEL * first.obs["cell_type"].nunique(), (logged(first), logged(second))
        lists = {method: ranking(first) for method, ranking in (PEERS | {"resvae's lists": resvae}).items()}
        row = {
            method: compute_macro_f1(*logs, pd.unique(top.to_numpy().ravel())[:size]) for method, top in lists.items()
        }
        chosen = choose_panel(first, size)
        row |= {"panel": compute_macro_f1(*logs, chosen["feature"]), "as it reports": chosen["f1"].iloc[-1]}
        yield from ((name, row), ("mean", row))


def run_nsforest(adata):
    from nsforest import nsforesting, preprocessing

    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        adata = preprocessing.prep_binary_scores(preprocessing.prep_medians(adata, "cell_type"), "cell_type")
        found = nsforesting.NSForest(adata, "cell_type", output_folder=f"{directory}/")
    return found["NSForest_markers"].explode().dropna().unique()


def nsforest(names):
    """Give the panel as many features as NS-Forest chooses."""
    if not find_spec("nsforest"):
        yield "not installed", {}
        return
    for name in names:
        first, second = halves(cleaned(name), 0)
        logs, features = (logged(first), logged(second)), []
        row = {"NS-Forest seconds": seconds(lambda: features.extend(run_nsforest(logs[0].copy())))}  # noqa: B023
        rv.tl.ensemble(first, "cell_type", sample_key=None, config=rv.Config.linear())
        row |= {"panel seconds": seconds(choose_panel, first, len(features)), "size": len(features)}
        row |= {
            "NS-Forest": compute_macro_f1(*logs, features),
            "panel": compute_macro_f1(*logs, rv.get.table(first, "panel")["feature"]),
        }
        yield from ((name, row), ("mean", row))


def speed(names):
    for name in names:
        adata = cleaned(name)
        rv.tl.ensemble(adata, "cell_type", config=rv.Config.linear())
        sizes = (FEATURES_PER_LABEL * adata.obs["cell_type"].nunique(), 100)
        yield (
            name,
            dict(zip(("two a label", "100"), (seconds(choose_panel, adata, size) for size in sizes), strict=True)),
        )


if __name__ == "__main__":
    run_parts(__doc__, DATASETS, [top_lists, speed, nsforest])
