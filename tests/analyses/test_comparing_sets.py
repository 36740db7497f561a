import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import jaccard, run, saved_and_read, sets, top, truth
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import resvae as rv
from resvae._stats.overlap import count_shared_items
from resvae._stats.overrepresentation import compute_log10_hypergeometric_tail

set_strategy = st.lists(st.sets(st.integers(0, 12)), min_size=1, max_size=4)


@given(set_strategy, set_strategy)
def test_shared_counts_and_their_test(first, second):
    assert count_shared_items(first, second).tolist() == [[len(a & b) for b in second] for a in first]
    a, b = first[0], second[0]
    expected = stats.hypergeom.sf(len(a & b) - 1, 13, len(a), len(b))
    assert 10 ** compute_log10_hypergeometric_tail(len(a & b), 13, len(a), len(b)) == pytest.approx(expected)


def test_overlap_between_labels(marked, tmp_path):
    rv.tl.overlap(marked, n_features=100)
    marked = saved_and_read(marked, tmp_path / "overlap.h5ad")
    best, pairs = top(marked, 100), rv.get.table(marked, "overlap")
    for row in pairs.itertuples():
        assert row.jaccard == pytest.approx(jaccard(best[row.group_a], best[row.group_b]))
        assert row.dice == pytest.approx(2 * row.jaccard / (1 + row.jaccard))
    different = pairs.query("group_a < group_b")
    np.testing.assert_allclose(different["pval_adj"], stats.false_discovery_control(different["pval"]))
    exclusive = rv.get.table(marked, "overlap_features").query("group == 'type0' and exclusive")["feature"]
    assert set(exclusive) == set(best["type0"]) - set(best["type1"]) - set(best["type2"])


def test_overlap_with_scanpy(marked):
    rv.tl.overlap(marked, "wilcoxon")
    found = sc.get.rank_genes_groups_df(marked, "type1", key="wilcoxon").query("pvals_adj <= 0.05 and scores > 0")
    resvae_set, scanpy_set = sets(marked)["type1"], set(found["names"])
    pair = rv.get.table(marked, "overlap").query("group_a == group_b == 'type1'").iloc[0]
    assert (pair.n_a, pair.n_b, pair.n_shared) == (len(resvae_set), len(scanpy_set), len(resvae_set & scanpy_set))
    only = rv.get.table(marked, "overlap_features").query("group == 'type1' and exclusive")
    assert set(only["feature"]) == resvae_set ^ scanpy_set


def test_sets_with_other_names_find_their_partners(marked):
    genes = sorted(sets(marked)["type2"])
    rv.tl.overlap(marked, {"mine": [*genes[1:], "never measured"], "empty": []})
    features = rv.get.table(marked, "overlap_features")
    assert set(features.query("group == 'mine'")["partner"]) == {"type2"}
    assert features.query("partner == 'type2' and exclusive")["feature"].tolist() == genes[:1]
    assert rv.get.table(marked, "overlap").query("group_b == 'empty'")["pval"].tolist() == [1, 1, 1]


def test_empty_sets_overlap_in_nothing(adata):
    adata.obs["cell_type"] = np.random.default_rng(0).permutation(adata.obs["cell_type"].tolist())
    rv.tl.overlap(run(adata, fdr=1e-9))
    assert not rv.get.table(adata, "overlap")["jaccard"].any()
    assert rv.get.table(adata, "overlap_features").empty


@pytest.mark.parametrize("method", ["rra", "maic"])
def test_consensus_finds_the_markers(marked, method, tmp_path):
    rv.tl.consensus(marked, ["resvae", "wilcoxon"], method=method, n_features=30)
    merged = rv.get.table(saved_and_read(marked, tmp_path / "merged.zarr"), "consensus")
    for label, rows in merged.groupby("group"):
        assert rows["rank"].tolist() == list(range(1, 31))
        assert len(set(rows["feature"][:10]) & truth(marked)[label]) >= 8
        assert rows["rank_resvae"].iloc[0] == top(marked, 300)[label].index(rows["feature"].iloc[0]) + 1


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_heavy_result_decides(marked, direction):
    rv.tl.consensus(marked, ["resvae", "wilcoxon"], weights={"resvae": 1, "wilcoxon": 1e4}, direction=direction)
    names = marked.uns["wilcoxon"]["names"]["type0"][:: 1 if direction == "up" else -1]
    assert rv.get.table(marked, "consensus")["feature"][:5].tolist() == names[:5].tolist()


def test_consensus_reads_cosg_and_needs_no_ensemble(marked):
    pytest.importorskip("cosg").cosg(marked, groupby="cell_type", key_added="cosg", n_genes_user=20)
    del marked.uns["resvae"]
    rv.tl.consensus(marked, ["cosg", "wilcoxon"])
    assert rv.get.table(marked, "consensus").groupby("group")["rank_cosg"].count().tolist() == [20] * 3


def test_labels_that_a_result_lacks_are_left_out(marked):
    marked.uns["mine"] = {"names": pd.DataFrame({"type0": marked.var_names[:5]})}
    with pytest.warns(UserWarning, match="left out: 'type1', 'type2'"):
        rv.tl.consensus(marked, ["resvae", "mine"])


def test_a_mudata_needs_its_modality(mdata):
    run(run(mdata), key_added="again", rng=1)
    with pytest.raises(ValueError, match="modality="):
        rv.tl.consensus(mdata, ["resvae", "again"])
    rv.tl.consensus(mdata, ["resvae", "again"], modality="atac")
    rv.tl.overlap(mdata, "again", modality="atac")
    assert rv.get.table(mdata, "consensus")["feature"].str.startswith("chr1").all()
    assert len(rv.get.table(mdata, "overlap", modality="atac")) == 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda adata: rv.tl.overlap(adata, "wilcox"), "Did you mean 'wilcoxon'"),
        (lambda adata: rv.tl.overlap(adata, {"a": ["CD3E"]}), "none of the result's features"),
        (lambda adata: rv.tl.overlap(adata, n_features=0), "n_features"),
        (lambda adata: rv.tl.overlap(adata, key_added="a/b"), "without '/'"),
        (lambda adata: rv.tl.consensus(adata, "resvae"), "two or more"),
        (lambda adata: rv.get.table(adata, "overlap"), "Run the tool"),
    ],
)
def test_bad_input(marked, call, message):
    with pytest.raises(ValueError, match=message):
        call(marked)
