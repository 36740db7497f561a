"""How well `find_programs` recovers programs, beside cNMF if that is installed.

`planted` thins random genes in real counts. `simulation` follows the style of cNMF's paper (Kotliar et al. 2019), with
its additive mixtures of identity and activity programs. `timing` runs both tools on the first data set.
"""

import contextlib
import io
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import anndata as ad
import numpy as np
import pandas as pd
from common import load, run_parts
from scipy import sparse
from sklearn.metrics import roc_auc_score

import resvae as rv
from resvae._ensemble import program_members

DATASETS = ["kang_ifnb", "pbmc3k", "pancreas_baron_human"]
KEY = "resvae_programs"
PROGRAMS = ((0.3, 4), (0.1, 5), (0.03, 10))  # the fraction of cells in which a program is active, and its fold change
WEAK_PROGRAMS = ((0.03, 4), (0.03, 5), (0.02, 6), (0.02, 8), (0.01, 8), (0.01, 12))
PROGRAM_SIZE, TOP_COUNT = 100, 50
RESTART_COUNT = 20


def plant_programs(adata, seed=0, programs=PROGRAMS):
    """Thin each program's genes in its inactive cells. Return the data, and each program's (genes, is_active)."""
    rng, counts, truth = np.random.default_rng(seed), adata.X.toarray().astype(int), []
    candidates = rng.permutation(np.flatnonzero((counts.mean(0) > 0.15) & (counts.mean(0) < 3)))
    for index, (fraction, fold_change) in enumerate(programs):
        genes, is_active = (
            candidates[PROGRAM_SIZE * index : PROGRAM_SIZE * (index + 1)],
            rng.random(len(counts)) < fraction,
        )
        block = np.ix_(~is_active, genes)
        counts[block] = rng.binomial(counts[block], 1 / fold_change)
        truth.append((set(adata.var_names[genes]), is_active))
    return ad.AnnData(sparse.csr_matrix(counts, dtype="float32"), obs=adata.obs.copy(), var=adata.var.copy()), truth


def score_recovery(programs, truth):
    """Return the precision of the top genes and the AUROC of usage for each planted program's best match.

    `programs` is a list of (ranked genes, usage by cell).
    """
    scores = []
    for expected, is_active in truth:
        genes, usage = max(programs, key=lambda program: len(expected & set(program[0][:TOP_COUNT])))
        scores.append((len(expected & set(genes[:TOP_COUNT])) / TOP_COUNT, roc_auc_score(is_active, usage)))
    return scores


def simulate_mixtures(cell_count=3000, gene_count=6000, type_count=13, log_fold=1.0, seed=0):
    """Return Poisson counts, and the (genes, is_active) of the activity program and then of each type.

    Each program raises 2.5% of the genes. In four types, 30% of the cells draw 10 to 70% of their counts from the
    activity program. 6% of the cells are doublets.
    """
    rng = np.random.default_rng(seed)
    is_raised = rng.random((type_count + 1, gene_count)) < 0.025
    profiles = rng.gamma(0.6, size=gene_count) * np.exp(is_raised * np.abs(rng.normal(log_fold, 1, is_raised.shape)))
    types = rng.integers(type_count, size=cell_count)
    activity = (types < 4) * (rng.random(cell_count) < 0.3) * rng.uniform(0.1, 0.7, cell_count)
    usage = np.column_stack([activity, np.eye(type_count)[types] * (1 - activity[:, None])])
    doublets = np.flatnonzero(rng.random(cell_count) < 0.06)
    usage[doublets] = (usage[doublets] + usage[rng.integers(cell_count, size=len(doublets))]) / 2
    means = usage @ (profiles / profiles.sum(axis=1, keepdims=True)) * rng.lognormal(7.6, 0.5, (cell_count, 1))
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(means * rng.gamma(10, 0.1, means.shape)), dtype="float32"))
    adata.obs["cell_type"] = pd.Categorical(types.astype(str))
    return adata, [(set(adata.var_names[genes]), cells > 0) for genes, cells in zip(is_raised, usage.T, strict=True)]


def run_resvae(adata, groupby="cell_type"):
    rv.tl.find_programs(adata, groupby)
    table = rv.get.features(adata, key=KEY, selected=False).set_index("group")
    return [(table.loc[name, "feature"].tolist(), usage.fillna(0)) for name, usage in adata.obsm[KEY].items()]


def run_untrained(adata):
    """Replace training by the identity, so that the members stay at their start."""

    def skip_training(data, members, is_training, starts, loading_error):
        return starts, [np.zeros((1, 4))] * len(members)

    with mock.patch.object(program_members, "train_programs", skip_training):
        return run_resvae(adata)


def run_cnmf(adata, component_count):
    from cnmf import cNMF

    with tempfile.TemporaryDirectory() as output_directory, contextlib.redirect_stdout(io.StringIO()):
        path = str(Path(output_directory) / "counts.h5ad")
        adata[:, np.ravel(adata.X.sum(axis=0)) > 0].copy().write_h5ad(path)
        model = cNMF(output_directory, "run")
        model.prepare(path, [component_count], n_iter=RESTART_COUNT, seed=1, num_highvar_genes=2000)
        model.factorize()
        model.combine()
        model.consensus(component_count, density_threshold=0.5, show_clustering=False)
        usage, _, _, top_genes = model.load_results(component_count, 0.5)
    return [(top_genes[name].astype(str).tolist(), usage[name].to_numpy()) for name in usage]


def measure_run(method, adata, *arguments):
    """Return a method's programs, and its times."""
    wall, cpu = time.perf_counter(), time.process_time()
    programs = method(adata, *arguments)
    return programs, {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - cpu}


def summarize_scores(programs, truth):
    return dict(zip(("precision", "AUROC"), np.mean(score_recovery(programs, truth), axis=0), strict=True))


def planted(names):
    for name in names:
        adata, truth = plant_programs(load(name))
        programs = run_resvae(adata)
        yield name, summarize_scores(programs, truth) | {"programs": len(programs)}


def training(names):
    """Compare the start with the trained members, on rare programs near the limit of detection."""
    for name in names:
        adata, truth = plant_programs(load(name), seed=1, programs=WEAK_PROGRAMS)
        yield "start", summarize_scores(run_untrained(adata), truth)
        yield "trained", summarize_scores(run_resvae(adata), truth)


def permuted(names):
    """Count the programs after each gene is permuted within the labels."""
    for name in names:
        adata, rng = load(name), np.random.default_rng(0)
        counts = adata.X.toarray()
        for cells in adata.obs.groupby("cell_type", observed=True).indices.values():
            counts[cells] = rng.permuted(counts[cells], axis=0)
        adata.X = sparse.csr_matrix(counts)
        rv.tl.find_programs(adata, "cell_type")
        yield name, {"programs": adata.obsm[KEY].shape[1]}


def simulation(names):
    """Give cNMF the true number of components."""
    adata, truth = simulate_mixtures()
    methods = {"resvae": (run_resvae,), "resvae without labels": (run_resvae, None)}
    for name, (method, *arguments) in (
        methods | ({"cNMF": (run_cnmf, len(truth))} if find_spec("cnmf") else {})
    ).items():
        programs, times = measure_run(method, adata, *arguments)
        identities = {} if name == "resvae" else summarize_scores(programs, truth[1:])
        scores = summarize_scores(programs, truth[:1]) | {f"identity {key}": value for key, value in identities.items()}
        yield name, scores | {"programs": len(programs)} | times


def timing(names):
    """Give cNMF 8 more components than labels. Both tools have been imported."""
    if not find_spec("cnmf"):
        yield "cNMF is not installed", {}
        return
    import cnmf  # noqa: F401

    adata, truth = plant_programs(load(names[0]))
    run_resvae(adata[:300].copy(), None)
    component_count = adata.obs["cell_type"].nunique() + 8
    for name, (method, *arguments) in {"resvae": (run_resvae,), "cNMF": (run_cnmf, component_count)}.items():
        programs, times = measure_run(method, adata, *arguments)
        yield name, summarize_scores(programs, truth) | times


if __name__ == "__main__":
    run_parts(__doc__, DATASETS, [planted, training, permuted, simulation, timing])
