"""How well `rv.tl.predict` labels other cells, beside CellTypist if that is installed.

`--data` takes pairs, as REFERENCE+QUERY, whose labels are spelt alike, or single data sets, which are split in half.
`tuning` and `held_out` stand for the pairs on which the constants were set, and for those kept apart from that.
An unknown cell counts as an error. References use the linear estimator unless RESVAE_BENCHMARK_VAE is set.
"""

import json
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import mudata as md
import numpy as np
import pandas as pd
from common import NO_TYPE, cleaned, halves, load, logged, run_parts, seconds
from sklearn.metrics import f1_score

import resvae as rv

PAIRS = {
    "tuning": [
        "pancreas_baron_human+pancreas_grun",
        "pancreas_grun+pancreas_baron_human",
        "pbmc3k+kang_ifnb",
        "kang_ifnb+pbmc3k",
    ],
    "held_out": [
        "pancreas_baron_human+pancreas_segerstolpe",
        "pancreas_grun+pancreas_segerstolpe",
        "pancreas_segerstolpe+pancreas_baron_human",
        "pancreas_segerstolpe+pancreas_grun",
        "pbmc3k+kang_harmony",
        "kang_ifnb+pbmc_facs_zheng",
    ],
}
TISSUE_PAIRS = ["pbmc3k+pancreas_grun", "pbmc3k+pancreas_segerstolpe", "pancreas_segerstolpe+pbmc3k"]
MULTIMODAL = {"citeseq_spleen_gayoso": "adt", "multiome_pbmc_10x": "atac", "multiome_snare_cortex": "atac"}
SYNONYMS = json.loads((Path(__file__).parent / "labels" / "blood_synonyms.json").read_text())
CONFIDENCE_BINS = [0, 0.5, 0.7, 0.8, 0.9, 0.95, 1]
CONFIG = rv.Config() if os.environ.get("RESVAE_BENCHMARK_VAE") else rv.Config.linear()


def expand_names(names):
    return [pair for name in names for pair in PAIRS.get(name, [name])]


@cache
def load_data_set(name):
    adata = cleaned(name)
    adata.obs["cell_type"] = adata.obs["cell_type"].astype(str).replace(SYNONYMS).astype("category")
    return adata


def load_shared_pair(name):
    """Return the reference and the query, with the features and labels that both have."""
    pair = [load_data_set(part) for part in name.split("+")]
    first, second = pair if len(pair) == 2 else halves(pair[0], 0)
    genes, labels = first.var_names.intersection(second.var_names), set(first.obs["cell_type"])
    labels &= set(second.obs["cell_type"])
    return [adata[adata.obs["cell_type"].isin(labels), genes].copy() for adata in (first, second)]


def fit_reference(reference):
    # The linear estimator's profiles of all cells do not depend on its members.
    rv.tl.ensemble(
        reference, "cell_type", config=CONFIG, n_jobs=1, **({} if rv.Config() == CONFIG else {"n_members": 1})
    )
    return reference


def run_resvae(reference, query):
    rv.tl.predict(query, fit_reference(reference))


def run_celltypist(reference, query):
    import celltypist

    model = celltypist.train(logged(reference), "cell_type", check_expression=False)
    query.obs["predicted"] = celltypist.annotate(logged(query), model).predicted_labels["predicted_labels"]


@cache
def predict_pair(name):
    reference, query = load_shared_pair(name)
    run_resvae(reference, query)
    return reference, query


def find_correct(query):
    return query.obs["predicted"].astype(str) == query.obs["cell_type"].astype(str)


def compute_macro_f1(query):
    expected, actual = query.obs["cell_type"].astype(str), query.obs["predicted"].astype(object).fillna("")
    return f1_score(expected, actual, labels=expected.unique(), average="macro")


def bin_confidence(queries):
    """Return the labelled cells' count, mean confidence and accuracy in each bin of confidence."""
    cells = pd.concat(
        pd.DataFrame({"confidence": query.obs["predicted_confidence"], "accuracy": find_correct(query)})
        for query in queries
    )
    bins = cells.groupby(pd.cut(cells["confidence"], CONFIDENCE_BINS), observed=True)
    return bins.mean().assign(cells=bins.size())


def accuracy(names):
    """Report macro F1, the unknown fraction, mean confidence minus accuracy, and the expected calibration error."""
    for name in expand_names(names):
        query = predict_pair(name)[1]
        bins = bin_confidence([query])
        gaps = bins["confidence"] - bins["accuracy"]
        row = {"macro F1": compute_macro_f1(query), "unknown": query.obs["predicted"].isna().mean()}
        row |= {
            "overconfidence": np.average(gaps, weights=bins["cells"]),
            "ECE": np.average(gaps.abs(), weights=bins["cells"]),
        }
        yield from ((name, row), ("mean", row))


def calibration(names):
    for interval, row in bin_confidence(predict_pair(name)[1] for name in expand_names(names)).iterrows():
        yield str(interval), row.to_dict()


def one_type(names):
    """Report each label's recall inside the whole query, and as a query of its own."""
    for name in expand_names(names):
        reference, query = predict_pair(name)
        for cells in query.obs.groupby("cell_type", observed=True).indices.values():
            alone = query[cells].copy()
            rv.tl.predict(alone, reference)
            row = {"inside": find_correct(query).iloc[cells].mean(), "alone": find_correct(alone).mean()}
            yield from ((name, row), ("mean", row))


def left_out(names):
    """Report the fraction of a label's cells that are unknown or under 0.5 when the reference lacks that label."""
    for name in expand_names(names):
        reference, query = load_shared_pair(name)
        for label in reference.obs["cell_type"].cat.categories:
            run_resvae(reference[reference.obs["cell_type"] != label].copy(), query)
            is_label = query.obs["cell_type"] == label
            row = {"rejected": (query.obs["predicted_confidence"][is_label] < 0.5).mean()}
            row["others unknown"] = query.obs["predicted"][~is_label].isna().mean()
            yield from ((name, row), ("mean", row))


def other_tissue(_):
    """Report the unknown fraction of another tissue's cells, with all their genes and with random subsets."""
    for name in TISSUE_PAIRS:
        reference, query = (load_data_set(part).copy() for part in name.split("+"))
        fit_reference(reference)
        draws, row = np.random.default_rng(0).random(query.n_vars), {}
        for fraction in (1, 0.5, 0.1):
            subset = query[:, draws < fraction].copy()
            rv.tl.predict(subset, reference)
            row[f"{fraction:.0%} of genes"] = subset.obs["predicted"].isna().mean()
        yield name, row


def modalities(_):
    """Report macro F1 in half of the cells from each modality and from both, for labels with 20 cells."""
    for name, other in MULTIMODAL.items():
        parts = {modality: load(f"{name}:{modality}") for modality in ("rna", other)}
        labels = parts["rna"].obs["cell_type"].astype(str)
        is_used = (labels.map(labels.value_counts()) >= 20) & ~labels.isin(NO_TYPE)
        reference, query = (
            md.MuData({modality: adata[is_used][start::2].copy() for modality, adata in parts.items()})
            for start in (0, 1)
        )
        fit_reference(reference)
        query.obs["cell_type"], row = query["rna"].obs["cell_type"], {}
        for title, modality in (("RNA", "rna"), ("other", other), ("both", None)):
            rv.tl.predict(query, reference, modality=modality)
            row[title] = compute_macro_f1(query if modality is None else query[modality])
        yield name, row


def peers(names):
    """Report seconds on one core, with training, and resvae's seconds without it."""
    predict_pair(expand_names(names)[0])  # the first run imports libraries
    for name in expand_names(names):
        row = {"predict seconds": seconds(rv.tl.predict, *predict_pair(name)[::-1])}
        for method in [run_resvae] + [run_celltypist] * bool(find_spec("celltypist")):
            reference, query = load_shared_pair(name)
            title = method.__name__.removeprefix("run_")
            row[f"{title} seconds"] = seconds(method, reference, query)
            row[f"{title} F1"] = compute_macro_f1(query)
        yield from ((name, row), ("mean", row))


if __name__ == "__main__":
    run_parts(__doc__, ["tuning"], [accuracy, calibration, left_out, one_type, other_tissue, modalities, peers])
