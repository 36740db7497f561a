from itertools import permutations, product

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from helpers import run, saved_and_read
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import resvae as rv
from resvae._genomics.motif_activity import PermutationNull

PEAK_COUNT = 2000
PEAKS = pd.Index([f"chr1:{start}-{start + 500}" for start in range(0, 1000 * PEAK_COUNT, 1000)])


def simulate_peaks(log_folds, obs, rng, gc=0.5):
    rates = rng.lognormal(-1.5, 0.6, PEAK_COUNT) * rng.lognormal(0, 0.4, (len(obs), 1)) * np.exp(log_folds)
    counts = sparse.csr_matrix(rng.poisson(rates), dtype=np.float32)
    return ad.AnnData(counts, obs.rename(index=str), pd.DataFrame({"gc": gc}, PEAKS))


def find_active(adata, matches, **options):
    rv.tl.score_motifs(adata, pd.DataFrame(matches, PEAKS), **{"gc": "gc"} | options)
    return rv.get.table(adata, "motif_scores").query("pval_adj <= 0.05")[["group", "motif"]].to_numpy().tolist()


def test_planted_motifs_and_their_factors_are_found(paired, data_directory, tmp_path):
    rv.tl.score_motifs(paired, motifs=data_directory / "motifs.jaspar", genome=data_directory / "genome.fa")
    labels = paired.obs["cell_type"]
    active = rv.get.table(paired, "motif_scores").query("pval_adj <= 0.05")
    assert active["motif"].tolist() == active["group"].tolist() == list(labels.cat.categories)
    scores = paired.obsm["motif_scores"]
    assert (scores.filter(like="type").idxmax(axis=1) == labels).mean() > 0.85
    np.testing.assert_allclose(active["activity"], np.diag(scores.groupby(labels, observed=True).mean()), rtol=1e-4)
    assert rv.get.table(paired, "motif_scores_tfs").empty

    rv.tl.score_motifs(paired, data_directory / "transcription_factors.jaspar", genome=data_directory / "genome.fa")
    ranking = rv.get.table(saved_and_read(paired, tmp_path / "a.h5mu"), "motif_scores_tfs")
    genes = paired["rna"].var.loc[ranking["gene"]]
    assert ranking["rank"].tolist() == [1, 2, 3] * 4
    assert genes["regulator_of"][::3].tolist() == list(labels.cat.categories)
    assert genes["marker_of"][1::3].isna().all()
    rv.tl.score_motifs(
        paired, data_directory / "transcription_factors.jaspar", genome=data_directory / "genome.fa", min_pct=1
    )
    assert rv.get.table(paired, "motif_scores_tfs").query("pct_in < 1")["rank"].eq(1).all()


def test_gc_bias_activates_no_motif():
    """One label's cells prefer GC-rich peaks, in which half of the motifs are more frequent."""
    rng, obs = np.random.default_rng(0), pd.DataFrame({"cell_type": np.repeat(["a", "b"], 100)})
    gc = rng.uniform(0.35, 0.65, PEAK_COUNT)
    adata = run(simulate_peaks(5 * np.outer(obs["cell_type"] == "a", gc - 0.5), obs, rng, gc))
    matches = rng.random((PEAK_COUNT, 40)) < 0.1 * np.exp(np.outer(gc - 0.5, np.repeat([0, 10], 20)))
    assert find_active(adata, matches) == []
    scores = adata.obsm["motif_scores"].to_numpy()
    assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=0.05)
    adata.var["constant"] = 0.5
    assert len(find_active(adata, matches, gc="constant")) >= 18


@pytest.mark.parametrize("design", ["cells", "separate donors", "paired donors"])
def test_variation_between_replicates_activates_no_motif(design):
    """Every motif varies between the replicates, and only motif 0 between the labels."""
    rng, samples = np.random.default_rng(0), np.repeat(np.arange(12), 25)
    obs = pd.DataFrame({"cell_type": np.array(["ctrl", "stim"])[samples % 2]})
    if design != "cells":
        obs["donor"] = pd.Categorical((samples // 2 if design == "paired donors" else samples).astype(str))
    matches = rng.random((PEAK_COUNT, 20)) < 0.05
    activities = rng.normal(0, 0.6, (300, 20)) if design == "cells" else rng.normal(0, 0.25, (12, 20))[samples]
    activities[:, 0] += 1.2 * (samples % 2)
    adata = run(simulate_peaks(activities @ matches.T, obs, rng), reference="ctrl")
    assert find_active(adata, matches) == [["stim", "0"]]
    assert design == "cells" or len(find_active(run(adata, reference="ctrl", sample_key=None), matches)) > 2


def test_a_level_of_within():
    rng = np.random.default_rng(0)
    obs = pd.DataFrame(
        list(product(["B", "T"], ["ctrl", "stim"], range(60))), columns=["cell_type", "condition", "cell"]
    )
    matches = rng.random((PEAK_COUNT, 10)) < 0.05
    responds = obs.eval("cell_type == 'T' and condition == 'stim'")
    adata = run(
        simulate_peaks(np.outer(responds, matches[:, 3]), obs, rng), "condition", within="cell_type", reference="ctrl"
    )
    assert find_active(adata, matches, within="T") == [["stim", "3"]]
    assert find_active(adata, matches, within="B") == []


def test_cells_are_scored_without_a_run_and_aligned_by_name(tmp_path, caplog):
    rng = np.random.default_rng(0)
    atac = simulate_peaks(0, pd.DataFrame(index=range(30)), rng)
    mdata = md.MuData(
        {"rna": ad.AnnData(np.ones((32, 2)), pd.DataFrame(index=[str(31 - i) for i in range(32)])), "atac": atac}
    )
    matches = pd.DataFrame({"Foo(Zf)/ChIP": rng.random(PEAK_COUNT) < 0.1, "absent": False}, PEAKS)
    for data in (atac, mdata):
        rv.tl.score_motifs(data, matches, gc="gc")
    assert "only cells are scored" in caplog.text
    scores = saved_and_read(mdata, tmp_path / "a.h5mu").obsm["motif_scores"]
    assert scores.loc[["30", "31"]].isna().all(axis=None)
    np.testing.assert_array_equal(scores.loc[atac.obs_names], atac.obsm["motif_scores"])
    assert (scores["absent"].dropna() == 0).all()


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_z_scores_equal_those_of_all_permutations(seed):
    rng, bins = np.random.default_rng(seed), np.array([0, 0, 0, 0, 1, 1, 1, 2])
    counts, proportions = rng.poisson(3, (2, 8)), rng.dirichlet(np.ones(8))
    match = np.array([1, rng.integers(2), 0, 0, 1, rng.integers(2), 0, 1], bool)
    residuals = counts - counts.sum(axis=1, keepdims=True) * proportions
    orders = product(permutations(range(4)), permutations(range(4, 7)), [(7,)])
    sums = np.array([residuals @ match[np.concatenate(order)] for order in orders])
    expected = (residuals @ match - sums.mean(axis=0)) / sums.std(axis=0)
    null = PermutationNull(sparse.csr_array(match[None]), bins)
    np.testing.assert_allclose(null.score_cells(sparse.csr_array(counts), proportions).ravel(), expected, atol=1e-6)
    np.testing.assert_allclose(null.test_effects(residuals)[0].ravel(), expected, atol=1e-6)
