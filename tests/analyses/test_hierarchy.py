import logging

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import QUICK, everything, real, run, saved_and_read, sets, small, top, truth
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

import resvae as rv

KEY = "resvae_hierarchy"
TOO_FEW_CELLS, TOO_FEW_SAMPLES = "too few cells to tell", "too few samples to tell"
# Each label expresses these blocks of ten genes. The two halves of B are one type.
BLOCKS = {"CD4": [0, 1], "CD8": [0, 2], "B a": [3, 4], "B b": [3, 4], "plasma": [3, 5], "mono/DC": [6, 7]}


def get_block(number):
    return {f"g{gene}" for gene in range(10 * number, 10 * number + 10)}


@pytest.fixture(scope="module")
def _lineages():
    rng = np.random.default_rng(0)
    labels = np.repeat(list(BLOCKS), [90, 70, 60, 40, 60, 60])
    means = np.ones((len(labels), 300))
    for label, blocks in BLOCKS.items():
        means[np.ix_(labels == label, np.isin(np.arange(300) // 10, blocks))] = 6
    adata = AnnData(sparse.csr_matrix(rng.poisson(means), dtype=np.float32))
    adata.var_names = [f"g{gene}" for gene in range(300)]
    adata.obs["cell_type"] = pd.Categorical(labels, list(BLOCKS))
    run(adata).X = None
    return adata


@pytest.fixture
def lineages(_lineages, no_training):
    """A run whose matrix is gone, and after which nothing can be trained."""
    return _lineages.copy()


def get_tree(data, **options):
    return rv.get.table(data, "hierarchy", key=KEY, **options).set_index("node")


def get_descendant_leaves(table):
    below = {leaf: {leaf} for leaf in table.index[table["leaf"]]}
    for node, parent in table["parent"][::-1].items():
        below.setdefault(parent, set()).update(below[node])
    return below


def test_tree_recovers_lineages_and_markers(lineages, tmp_path):
    rv.tl.hierarchy(lineages)
    adata = saved_and_read(lineages, tmp_path / "tree.h5ad")
    table, markers = get_tree(adata), top(adata, 10, key=KEY)
    assert table.loc[["CD4", "B b", "plasma"], "parent"].tolist() == ["CD4 + CD8", "B a + B b", "B a + B b + plasma"]
    assert table.loc["CD4 + CD8", ["n_cells", "n_labels", "leaf"]].tolist() == [160, 2, False]
    assert set(markers) == set(table.index)
    assert [set(markers[node]) for node in ("CD4 + CD8", "CD4", "plasma")] == [get_block(0), get_block(1), get_block(5)]
    assert set(table.index[~table["supported"]]) == {"B a", "B b"}
    assert ((table["separation"] > 1) == table["supported"])[table["leaf"]].all()
    assert adata.obs[KEY].value_counts(sort=False).to_dict() == {
        "CD4": 90,
        "CD8": 70,
        "B a + B b": 100,
        "plasma": 60,
        "mono/DC": 60,
    }


def test_node_equals_comparison_with_sibling(lineages):
    rv.tl.hierarchy(lineages)
    rv.tl.compare(lineages, {"B a + B b": ["B a", "B b"], "plasma": "plasma"})
    actual, expected = (everything(lineages, group="plasma", key=key) for key in (KEY, "resvae_compare"))
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    "parents",
    [
        "lineage",
        {"T": ["CD4", "CD8"], "B": ["B a", "B b", "plasma"]},
        {"CD4": "T", "CD8": "T", "B a": "B", "B b": "B", "plasma": "B", "mono/DC": "mono/DC"},
    ],
)
def test_parents_as_a_column_or_a_dict(lineages, parents):
    lineages.obs["lineage"] = lineages.obs["cell_type"].astype(str).str[0].map({"C": "T", "B": "B", "p": "B"})
    lineages.obs.iloc[0, lineages.obs.columns.get_loc("lineage")] = "B"
    rv.tl.hierarchy(lineages, parents)
    table = get_tree(lineages)
    assert table["parent"].tolist() == ["all labels", "T", "T", "all labels", "B", "B", "B", "all labels"]
    assert set(table.index[~table["supported"]]) == {"B a", "B b"}
    assert set(top(lineages, 10, key=KEY)["T"]) == get_block(0)
    assert "B a + B b" in lineages.obs[KEY].cat.categories


def test_nested_parents_only_children_and_clashing_names(lineages):
    parents = {"lymphoid": ["T", "plasma"], "T": ["CD4", "CD8"], "B a": ["B a", "B b"], "myeloid": ["mono/DC"]}
    rv.tl.hierarchy(lineages, parents)
    table, markers = get_tree(lineages), top(lineages, 20, key=KEY)
    assert table.loc[["T", "B a", "mono/DC"], "parent"].tolist() == ["lymphoid", "B a (all)", "myeloid"]
    assert set(markers["mono/DC"]) == set(markers["myeloid"]) == get_block(6) | get_block(7)
    assert len(rv.pl.hierarchy(lineages).texts) == 4


def test_given_parents_that_are_one_type_are_unsupported(lineages):
    rv.tl.hierarchy(lineages, {"x": ["B a"], "y": ["B b"]})
    table = get_tree(lineages)
    assert set(table.index[~table["supported"]]) == {"x", "y", "B a", "B b"}
    assert lineages.obs[KEY].nunique() == 5


def test_a_second_call_is_silent_and_a_new_run_drops_the_tree(caplog):
    adata = run(small())
    rv.tl.hierarchy(adata)
    with caplog.at_level(logging.WARNING, "resvae"):
        rv.tl.hierarchy(adata, {"pair": ["type0", "type1"]})
    assert not caplog.records
    rv.tl.select(adata, key=KEY, cutoff=3)
    assert "pair" in get_tree(adata).index
    with pytest.raises(ValueError, match="no table 'hierarchy'"):
        get_tree(run(adata))


def test_the_tree_follows_renamed_labels(lineages):
    rv.tl.hierarchy(lineages)
    lineages.rename_categories("cell_type", ["helper", "killer", *list(BLOCKS)[2:]])
    assert get_tree(lineages).loc["killer", "parent"] == "helper + killer"
    assert set(top(lineages, 10, key=KEY)["helper + killer"]) == get_block(0)
    assert "killer" in [label.get_text() for label in rv.pl.hierarchy(lineages).get_yticklabels()]


@pytest.mark.parametrize("options", [{"batch_key": "donor"}, {"sample_key": "donor"}, {"within": "donor"}])
def test_other_designs(options):
    adata = small(label_sizes=(160, 80), mean_count=2)
    adata.obs["donor"] = np.resize(list("wxyz"), adata.n_obs)
    halves = np.where(np.arange(adata.n_obs) // 4 % 2, "a", "b")
    adata.obs["cluster"] = np.where(adata.obs["cell_type"] == "type0", halves, "type1")
    rv.tl.hierarchy(run(adata, "cluster", **options))
    assert sorted(adata.obs[KEY].value_counts()) == [80, 160]
    assert set(top(adata, 5, key=KEY, within="w" if "within" in options else None)["type1"]) <= truth(adata)["type1"]


def test_clusters_that_differ_only_by_their_batches_are_merged():
    rng = np.random.default_rng(0)
    adata = small(label_sizes=(400, 80), mean_count=2)
    batch = rng.random(adata.n_obs) < 0.5
    counts = adata.X.toarray()
    counts[batch, 100:200] *= 3
    adata.X, adata.obs["batch"] = counts, batch
    mostly_batch = batch ^ (rng.random(adata.n_obs) < 0.15)
    adata.obs["cluster"] = np.where(adata.obs["cell_type"] == "type0", np.where(mostly_batch, "a", "b"), "other")
    for batch_key, n_groups in ((None, 3), ("batch", 2)):
        rv.tl.hierarchy(run(adata, "cluster", batch_key=batch_key))
        assert adata.obs[KEY].nunique() == n_groups


def test_soft_labels_and_the_published_design():
    adata = small(mean_count=2)
    adata.obsm["soft"] = 0.85 * pd.get_dummies(adata.obs["cell_type"], dtype=float) + 0.05
    for options in ({"groupby": None, "memberships": "soft"}, {"config": rv.Config.paper(max_epochs=1)}):
        rv.tl.hierarchy(run(adata, **options))
        assert adata.obs[KEY].tolist() == adata.obs["cell_type"].tolist()


def test_confounded_siblings_get_no_markers_and_are_not_merged():
    adata = small(label_sizes=(120, 120), mean_count=2)
    condition = adata.obs["condition"] = np.resize(["ctrl", "stim"], adata.n_obs)
    adata.obs["cluster"] = np.where(adata.obs["cell_type"] == "type0", condition, "type1")
    run(adata, ["cluster", "condition"])
    with pytest.raises(ValueError, match="factor="):
        rv.tl.hierarchy(adata)
    with pytest.warns(UserWarning, match="get no markers"):
        rv.tl.hierarchy(adata, factor="cluster")
    assert set(sets(adata, key=KEY)) == {"ctrl + stim", "type1"}
    assert get_tree(adata).loc[["ctrl", "stim"], "verdict"].tolist() == [TOO_FEW_CELLS] * 2
    assert adata.obs[KEY].nunique() == 3


@pytest.mark.parametrize(("n_cells", "n_genes", "n_clusters"), [(600, 600, 2), (1500, 100, 3), (600, 400, 8)])
def test_clusters_of_one_type_have_markers_but_no_support(n_cells, n_genes, n_clusters):
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(2, 2 / (2 + rng.lognormal(0, 1, n_genes)), (n_cells, n_genes))
    points = PCA(10, random_state=0).fit_transform(np.log1p(1000 * counts / counts.sum(axis=1, keepdims=True)))
    adata = AnnData(counts.astype(np.float32))
    adata.obs["cluster"] = KMeans(n_clusters, random_state=0).fit_predict(points)
    rv.tl.hierarchy(run(adata, "cluster"))
    assert any(sets(adata).values())
    assert get_tree(adata)["verdict"].tolist() == ["merged"] * n_clusters
    assert adata.obs[KEY].cat.categories.tolist() == [" + ".join(map(str, range(n_clusters)))]
    assert rv.pl.hierarchy(adata).texts[0].get_text().startswith("No supported split")


def test_plot_matches_detection_rates():
    adata = run(small(mean_count=2))
    rv.tl.hierarchy(adata)
    ax = rv.pl.hierarchy(adata, n_features=2)
    labels, genes = ([text.get_text() for text in ticks] for ticks in (ax.get_yticklabels(), ax.get_xticklabels()))
    assert len(genes) == len(set(genes)) == 2 * len(ax.patches) == 8
    detection = (adata.to_df() > 0).groupby(adata.obs["cell_type"], observed=True).mean().loc[labels, genes]
    sizes = ax.collections[-1].get_sizes()
    np.testing.assert_allclose(sizes / sizes.max(), detection.to_numpy().ravel() / detection.max(axis=None), rtol=1e-4)
    darkest = ax.collections[-1].get_array().reshape(3, 8).argmax(axis=0)
    assert [labels[row] for row in darkest] == adata.var["marker_of"][genes].tolist()
    for box in ax.patches:
        assert box.get_y() < darkest[round(box.get_x() + 0.5)] < box.get_y() + box.get_height()


def test_plot_puts_labels_between_tree_and_dots_and_uses_symbols():
    adata = small(mean_count=2)
    adata.var["feature_name"], adata.var_names = adata.var_names, [f"ENSG{index:011d}" for index in range(adata.n_vars)]
    rv.tl.hierarchy(run(adata))
    ax = rv.pl.hierarchy(adata)
    ax.figure.draw_without_rendering()
    branches = np.array([line.get_window_extent().intervalx for line in ax.lines])
    labels = np.array([label.get_window_extent().intervalx for label in ax.get_yticklabels()])
    assert 0 <= branches.min() < branches.max() < labels.min() < labels.max() < ax.bbox.x0
    assert labels.min() - branches.max() < 0.2 * ax.figure.dpi
    assert {label.get_text() for label in ax.get_xticklabels()} <= set(adata.var["feature_name"])


def test_merged_branches_are_dotted(lineages):
    rv.tl.hierarchy(lineages)
    ax = rv.pl.hierarchy(lineages)
    dotted = [ax.get_yticklabels()[int(line.get_ydata()[-1])] for line in ax.lines if line.get_linestyle() != "-"]
    assert {label.get_text() for label in dotted} == {"B a", "B b"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parents": "lineag"}, "no obs column"),
        ({"parents": "donor"}, "not a coarser grouping"),
        ({"parents": {"T": ["CD4", "cd8"]}}, "Did you mean 'CD8'"),
        ({"parents": {"T": ["CD4"], "B": ["CD4"]}}, "one parent"),
        ({"parents": {"CD4": "x", "x": "y", "y": "x"}}, "each other's ancestors"),
        ({"parents": {"lymphoid": {"T": ["CD4"]}}}, "is a dict"),
        ({"factor": "donor"}, "no factor"),
        ({"key_added": "resvae"}, "overwrite the fit"),
        ({"key_added": "cell_type"}, "overwrite the labels"),
        ({"key": "other"}, "rv.tl.ensemble first"),
    ],
)
def test_invalid_arguments_leave_data_unchanged(lineages, options, message):
    lineages.obs["donor"] = np.resize(["x", "y"], lineages.n_obs)
    with pytest.raises(ValueError, match=message):
        rv.tl.hierarchy(lineages, **options)
    assert (list(lineages.uns), list(lineages.obs)) == (["resvae"], ["cell_type", "donor"])


def test_cortex_classes_are_nodes():
    adata = real("brain_zeisel.h5ad")
    adata = adata[adata.obs["cell_type_fine"] != "(none)"].copy()
    rv.tl.hierarchy(run(adata, "cell_type_fine"))
    nodes = get_descendant_leaves(get_tree(adata)).values()
    for subtypes in map(set, adata.obs.groupby("cell_type", observed=True)["cell_type_fine"].unique()):
        assert max(len(node & subtypes) / len(node | subtypes) for node in nodes) >= 0.8


def test_pbmc_types_are_supported_and_recommended():
    adata = real("pbmc3k.h5ad")
    labels = adata.obs["cell_type"].astype(str)
    rv.tl.hierarchy(run(adata))
    assert adata.obs[KEY].tolist() == labels.tolist()
    t_and_nk = next(
        node for node, leaves in get_descendant_leaves(get_tree(adata)).items() if len(leaves) == 4 and "NK" in leaves
    )
    assert "CD3D" in top(adata, 5, key=KEY)[t_and_nk]

    logged = np.log1p(adata.X.multiply(1e4 / adata.X.sum(axis=1))).tocsr()
    adata.obsm["X_pca"] = PCA(20, svd_solver="arpack", random_state=0).fit_transform(logged)
    adata.obs["coarse"] = np.select([labels == "B", labels.str.contains(" T|NK")], ["B", "T and NK"], "myeloid")
    adata.obs["too fine"] = KMeans(20, random_state=0).fit_predict(adata.obsm["X_pca"])
    rv.tl.score_clusterings(adata, ["coarse", "too fine", "cell_type"], n_members=3, config=QUICK)
    assert rv.get.table(adata, "score_clusterings")["recommended"].tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("name", "modality", "labels"),
    [
        ("atac_bmmc_granja.h5ad", None, ["19_CD8.N", "22_CD4.M"]),
        ("multiome_snare_cortex.h5mu", "rna", ["Endo", "L2/3"]),
    ],
)
def test_real_types_with_low_power_are_not_merged(name, modality, labels):
    adata = real(name) if modality is None else real(name)[modality].copy()
    rv.tl.hierarchy(run(adata, n_members=1))
    assert get_tree(adata).loc[labels[0], "verdict"] == TOO_FEW_CELLS
    assert set(labels) <= set(adata.obs[KEY])


def test_merged_labels_of_a_large_tree_share_one_group(lineages, monkeypatch):
    monkeypatch.setattr("resvae._inference.label_tree._MAX_LABELS_WITH_ALL_MARKERS", 5)
    rv.tl.hierarchy(lineages)
    assert set(get_tree(lineages).index) - set(sets(lineages, key=KEY)) == {"B a", "B b"}
