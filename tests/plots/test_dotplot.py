from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
from drawn import all_text, blocks, dots, notes, ticks
from helpers import everything, run, small
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import resvae as rv
from resvae.pl._top_features import assign_distinct_features


def compute_cell_statistics(adata, cells, features):
    """Return the features' mean proportion of a cell's counts, and the proportion of the cells that have them."""
    counts = sparse.csr_array(adata[cells].X).toarray()
    feature_counts = counts[:, adata.var_names.get_indexer(features)]
    return (feature_counts / counts.sum(axis=1, keepdims=True)).mean(axis=0), (feature_counts > 0).mean(axis=0)


def assert_shows(ax, adata, masks):
    means, detection = np.stack([compute_cell_statistics(adata, cells, ticks(ax.xaxis)) for cells in masks], axis=1)
    colors, areas, _ = dots(ax)
    np.testing.assert_allclose(np.nan_to_num(colors - means / means.max(axis=0)), 0, atol=0.08)
    np.testing.assert_allclose(areas / areas.max(), detection / detection.max(), atol=1e-4)


def test_a_block_for_each_label_with_the_cells_values(fitted):
    ax = rv.pl.dotplot(fitted, n_features=2)
    assert blocks(ax) == {name: genes[:2] for name, genes in rv.get.feature_sets(fitted).items()}
    assert_shows(ax, fitted, [fitted.obs["cell_type"] == label for label in ticks(ax.yaxis)])
    is_selected = everything(fitted).pivot(index="group", columns="feature", values="selected")
    np.testing.assert_array_equal(dots(ax)[2], is_selected[ticks(ax.xaxis)])


def test_a_shared_feature_is_drawn_once(fitted):
    rv.tl.select(fitted, cutoff=None, fdr=None)
    sets, ax = rv.get.feature_sets(fitted), rv.pl.dotplot(fitted, n_features=300)
    assert set(sets["type0"]) & set(sets["type1"])
    assert sorted(ticks(ax.xaxis)) == sorted(set().union(*sets.values()))
    assert all(features[:5] == sets[name][:5] for name, features in blocks(ax).items())


@given(st.lists(st.lists(st.integers(0, 12), unique=True), min_size=1, max_size=5), st.integers(1, 4))
def test_a_block_is_full_unless_the_others_have_its_features(rankings, size):
    arrays = [np.array(ranking, int) for ranking in rankings]
    assigned = assign_distinct_features(arrays, arrays, size)
    drawn = np.concatenate(assigned).tolist()
    assert len(drawn) == len(set(drawn))
    for ranking, block in zip(rankings, assigned, strict=True):
        assert [feature for feature in ranking if feature in block] == block.tolist()
        assert len(block) == size or (len(block) < size and set(ranking) <= set(drawn))


def test_a_ring_leaves_a_gap_around_its_dot(fitted):
    ax = rv.pl.dotplot(fitted)
    _, areas, has_ring = dots(ax)
    assert (np.sqrt(ax.collections[1].get_sizes()) - np.sqrt(areas[has_ring]) > 3).all()


def test_a_dot_from_few_cells_is_grey_and_sets_no_scale():
    labels = np.repeat(["a", "b", "rare"], [400, 400, 19])
    counts = np.random.default_rng(0).poisson(0.3, (len(labels), 200)).astype(np.float32)
    counts[:, 0] = 0
    counts[:40, 0] = counts[-3:, 0] = 1
    ax = rv.pl.dotplot(run(ad.AnnData(counts, {"cell_type": labels})), features=["0"])
    np.testing.assert_allclose(dots(ax)[0].ravel(), [1, 0, np.nan], atol=1e-6)
    assert "under 5 cells" in all_text(ax)


def test_sizes_show_levels_if_every_cell_has_every_feature():
    labels = np.repeat(["a", "b"], 100)
    counts = np.random.default_rng(0).poisson(30, (len(labels), 60)).astype(np.float32)
    counts[labels == "a", 0] *= 4
    colors, areas, _ = dots(rv.pl.dotplot(run(ad.AnnData(counts, {"cell_type": labels})), features=["0"]))
    np.testing.assert_allclose([colors.ravel(), areas.ravel() / areas.max()], [[1, 0.25]] * 2, atol=0.03)


def test_long_names_leave_half_of_the_height_to_the_dots():
    adata = small(label_sizes=(40,) * 10)
    adata.var_names = [f"chr10:{10**8 + 1000 * index}-{10**8 + 1000 * index + 500}" for index in range(adata.n_vars)]
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(lambda name: f"{name} central memory T cell")
    ax = rv.pl.dotplot(run(adata))
    ax.figure.canvas.draw()
    assert ax.get_position().height > 0.5


def test_symbols_name_identifiers_and_either_finds_a_feature(adata):
    adata.var["feature_name"] = adata.var_names
    adata.var_names = [f"ENSG{index:011}" for index in range(adata.n_vars)]
    ax = rv.pl.dotplot(run(adata), features=["gene003", "ENSG00000000005"])
    assert ticks(ax.xaxis) == ["gene003", "gene005"]


def test_one_labels_block_has_rows_for_its_rivals(fitted):
    ax = rv.pl.dotplot(fitted, "type1")
    assert (list(blocks(ax)), ticks(ax.yaxis)) == (["type1"], ["type0", "type1", "type2"])


def test_merged_labels_and_their_control(fitted):
    rv.tl.compare(fitted, {"both": ["type0", "type1"]}, "type2")
    ax = rv.pl.dotplot(fitted, key="resvae_compare")
    assert (list(blocks(ax)), ticks(ax.yaxis)) == (["both"], ["both", "type2"])
    assert_shows(ax, fitted, [fitted.obs["cell_type"] != "type2", fitted.obs["cell_type"] == "type2"])
    assert dots(ax)[2].mean(axis=1).tolist() == [1, 0]
    folds = rv.get.features(fitted, key="resvae_compare")["log2fc"]
    np.testing.assert_allclose(-np.log2(dots(ax)[0][1]), folds, atol=0.01)


def test_one_level_of_a_study(study):
    ax = rv.pl.dotplot(study, within="Mono")
    assert set(ticks(ax.xaxis)) == set(study.var_names[:10])
    assert ax.get_title("left") == "within Mono"
    assert_shows(ax, study, [study.obs.eval(f"cell_type == 'Mono' and condition == '{c}'") for c in ticks(ax.yaxis)])


def test_named_features_in_named_blocks(study):
    requested = {"mine": ["g3", "g1"], "never seen": ["g199"]}
    ax = rv.pl.dotplot(study, features=requested)
    assert blocks(ax) == requested
    assert not np.any(dots(ax), axis=(0, 1))[-1]
    assert ticks(rv.pl.dotplot(study, features="g7").xaxis) == ["g7"]


def test_two_factors_that_share_a_label(adata):
    adata.obs["other"] = np.where(np.arange(adata.n_obs) % 2, "type0", "x")
    ax = rv.pl.dotplot(run(adata, ["cell_type", "other"]))
    assert ticks(ax.yaxis) == ["cell_type:type0", "type1", "type2", "other:type0", "x"]
    assert notes(ax) == "No feature is selected for other:type0, x."


def test_a_result_without_a_fit():
    adata = ad.read_h5ad(Path(__file__).parents[1] / "stored/format1-pandas2/result.h5ad")
    ax = rv.pl.dotplot(adata, n_features=1)
    colors = dots(ax)[0]
    assert [ticks(ax.yaxis)[row] for row in colors.argmax(axis=0)] == list(blocks(ax))
    folds = everything(adata, group=ticks(ax.yaxis)[0]).set_index("feature")["log2fc"][ticks(ax.xaxis)]
    np.testing.assert_allclose(np.log2(colors[0] / colors[1]), folds, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": []}, "empty"),
        ({"features": {}}, "empty"),
        ({"groups": []}, "empty"),
        ({"features": ["gene01"]}, "Did you mean"),
        ({"n_features": 0}, "at least 1"),
        ({"within": "B"}, "no levels"),
    ],
)
def test_bad_input(fitted, options, message):
    with pytest.raises(ValueError, match=message):
        rv.pl.dotplot(fitted, **options)


def test_dots_shrink_to_fit_given_axes(fitted):
    ax = rv.pl.dotplot(fitted, ax=plt.subplots(figsize=(2, 2))[1])
    assert np.sqrt(dots(ax)[1].max()) < 72 * ax.bbox.width / ax.figure.dpi / len(ax.get_xticks())
