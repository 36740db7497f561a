"""Studies with donors: false positives, calibration, power beside PyDESeq2, markers, and simulated truth.

A file given with --data needs `donor` and `condition` in obs, with each donor under "ctrl" and "stim".
All parts use the linear estimator, whose test is that of the default. `compare_with_pydeseq2` runs only if it is named.
"""

import sys
import time
from itertools import combinations

import numpy as np
import pandas as pd
import scanpy as sc
from common import DATA, load, run_parts

import resvae as rv

WITHIN = {"groupby": "condition", "within": "cell_type", "sample_key": "donor", "reference": "ctrl"}
UNPAIRED_STUDIES = ["brain_autism_velmeshev", "pancreas_segerstolpe"]
MARKER_STUDIES = [
    "kang_ifnb",
    "kang_full",
    "pancreas_baron_human",
    "pancreas_grun",
    "pancreas_segerstolpe",
    "citeseq_spleen_gayoso:rna",
]
PERMUTATION_COUNT = 10


def run_linear(adata, groupby=None, **options):
    rv.tl.ensemble(adata, groupby, **{"config": rv.Config.linear(), "n_members": 4} | options)


def get_largest_types(adata, count=4):
    return adata.obs["cell_type"].value_counts().index[:count]


def get_selected(adata, direction, **options):
    return rv.get.features(adata, direction=direction, **options)["feature"]


def summarize_null_runs(adata, run_count, draw_design):
    """Return the sizes of the selected sets, and the fractions of small p-values among genes in 5% of the cells."""
    set_sizes, pvalues = [], []
    is_expressed = np.ravel((adata.X > 0).mean(axis=0)) >= 0.05
    for index in range(run_count):
        run_linear(adata, **draw_design(index))
        set_sizes.append(sum(len(get_selected(adata, direction)) for direction in ("up", "down")))
        table = rv.get.features(adata, selected=False)
        pvalues.append(table["pval"][table["feature"].isin(adata.var_names[is_expressed])])
    fractions = {f"p < {alpha}": (pd.concat(pvalues) < alpha).mean() for alpha in (0.05, 0.01, 0.001)}
    return {"median": np.median(set_sizes), "max": max(set_sizes), "any": np.mean(np.array(set_sizes) > 0)} | fractions


def measure_null_splits(names):
    """Split the control donors into two arms in every way."""
    study = load(names[0])
    for label in get_largest_types(study):
        adata = study[(study.obs["cell_type"] == label) & (study.obs["condition"] == "ctrl")].copy()
        first, *others = adata.obs["donor"].unique()
        splits = list(combinations(others, len(others) // 2))

        def draw_design(index, adata=adata, first=first, splits=splits):
            adata.obs["arm"] = adata.obs["donor"].isin([first, *splits[index]])
            return {"groupby": "arm", "reference": "False"}

        yield label, summarize_null_runs(adata, len(splits), draw_design)


def measure_calibration(_):
    """Permute the conditions between donors, or draw a random score for each donor."""
    for name in UNPAIRED_STUDIES:
        study = load(name)
        for label in get_largest_types(study, 3):
            adata, rng = study[study.obs["cell_type"] == label].copy(), np.random.default_rng(0)
            conditions = adata.obs.groupby("donor", observed=True)["condition"].first().astype(str)
            donor = conditions.index.get_indexer(adata.obs["donor"])

            def permute_conditions(_, adata=adata, rng=rng, conditions=conditions, donor=donor):
                adata.obs["permuted"] = rng.permutation(conditions)[donor]
                return {"groupby": "permuted", "reference": conditions.iloc[0]}

            def draw_scores(_, adata=adata, rng=rng, donor=donor):
                adata.obs["score"] = rng.normal(size=donor.max() + 1)[donor]
                return {"trend_key": "score"}

            for kind, draw_design in (("conditions", permute_conditions), ("trend", draw_scores)):
                yield f"{name}, {label}, {kind}", summarize_null_runs(adata, PERMUTATION_COUNT, draw_design)


def fit_pydeseq2(adata):
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    sums = sc.get.aggregate(adata, ["donor", "condition"], "sum")
    counts = pd.DataFrame(sums.layers["sum"], sums.obs_names, sums.var_names).astype(int)
    fitted = DeseqDataSet(
        counts=counts.loc[:, counts.sum() >= 10], metadata=sums.obs, design="~donor + condition", quiet=True, n_cpus=1
    )
    fitted.deseq2()
    test = DeseqStats(fitted, contrast=["condition", "stim", "ctrl"], quiet=True, n_cpus=1)
    test.summary()
    return test.results_df


def compute_recall(adata, expected):
    """Yield the fraction of PyDESeq2's significant twofold genes that is selected, by type and direction."""
    expected = expected.query("padj < 0.05 and abs(log2FoldChange) >= 1")
    expected = expected.assign(direction=np.where(expected["log2FoldChange"] > 0, "up", "down"), selected=False)
    for (label, direction), genes in expected.groupby(["cell_type", "direction"])["gene"]:
        expected.loc[genes.index, "selected"] = genes.isin(get_selected(adata, direction, within=label))
    for label, rows in [*expected.groupby("cell_type"), ("all types", expected)]:
        up, down = (rows["selected"][rows["direction"] == direction] for direction in ("up", "down"))
        yield (
            label,
            {"induced": len(up), "up selected": up.mean(), "repressed": len(down), "down selected": down.mean()},
        )


def measure_recall(_):
    """Compare with the stored output of PyDESeq2 0.5.4 for four types of kang_full."""
    adata = load("kang_full")
    run_linear(adata, **WITHIN, n_members=20)
    yield from compute_recall(adata, pd.read_csv(DATA / "ref/kang_full_pydeseq2.tsv.gz", sep="\t"))


def compare_with_pydeseq2(names):
    """Run PyDESeq2 on every type, which takes minutes, and compare the CPU time and the selected genes."""
    adata, start = load(names[0]), time.process_time()
    tables = {label: fit_pydeseq2(adata[adata.obs["cell_type"] == label]) for label in adata.obs["cell_type"].unique()}
    seconds = {"PyDESeq2": time.process_time() - start}
    for name, config in (("linear", rv.Config.linear()), ("default", rv.Config())):
        for _ in range(2):  # the first run compiles and imports
            start = time.process_time()
            rv.tl.ensemble(adata, **WITHIN, config=config)
            seconds[name] = time.process_time() - start
    yield from compute_recall(adata, pd.concat(tables, names=["cell_type", "gene"]).reset_index())
    yield "CPU seconds", seconds


def measure_markers(_):
    """Return the selected fraction of each label's top 50, with donors and with cells as replicates."""
    for name in MARKER_STUDIES:
        adata, figures = load(name), {}
        if ":" in name:
            adata.obs["donor"] = load(f"{name}#donor").obs["cell_type"]
        large_labels = adata.obs["cell_type"].value_counts().loc[lambda count: count >= 30].index
        for unit, sample_key in (("donors", "auto"), ("cells", None)):
            run_linear(adata, "cell_type", sample_key=sample_key, n_members=20)
            top = rv.get.features(adata, selected=False).query("rank <= 50")
            figures[unit] = top["selected"].mean()
            figures[f"{unit}, 30 cells or more"] = top["selected"][top["group"].isin(large_labels)].mean()
        yield name, figures


def measure_simulations(_, seed_count=3):
    for paired in (True, False):
        for donor_count in (3, 5, 10):
            for seed in range(seed_count):
                sizes = [(120, 60, 20), (15, 200, 60), (40, 40, 400)][seed % 3]
                adata = rv.datasets.donor_study(donor_count, paired=paired, type_sizes=sizes, n_genes=2000, rng=seed)
                run_linear(adata, **WITHIN, n_members=20)
                types, truth = adata.obs["cell_type"].unique(), adata.var["responds_in"].astype(object)
                table = pd.concat([rv.get.features(adata, within=label).assign(type=label) for label in types])
                responds_in = truth[table["feature"]].to_numpy()
                is_particular, is_specific = responds_in == table["type"].to_numpy(), table["specific"].to_numpy()
                is_true, particular_count = is_particular | (responds_in == "all"), (truth == "type0").sum()
                figures = {
                    "false": 1 - is_true.mean(),
                    "found": is_true.sum() / (len(sizes) * (truth == "all").sum() + particular_count),
                    "false among shared": (truth[get_selected(adata, "up")] != "all").mean(),
                    "false among specific": (is_specific & ~is_particular).sum() / max(is_specific.sum(), 1),
                    "specific found": (is_specific & is_particular).sum() / particular_count,
                }
                yield f"{donor_count} against {donor_count}, {'paired' if paired else 'unpaired'}", figures


if __name__ == "__main__":
    parts = [measure_null_splits, measure_calibration, measure_recall, measure_markers, measure_simulations]
    run_parts(__doc__, ["kang_full"], parts + [compare_with_pydeseq2] * ("compare_with_pydeseq2" in sys.argv))
