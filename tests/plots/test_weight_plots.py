import subprocess
import sys

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
from drawn import all_text, blocks, lines, notes, ticks
from helpers import run, top

import resvae as rv
from resvae._storage.results import read_result

BY_GROUP = ["parallel_coords", "andrews_curves", "heatmap", "ranked_weights", "dotplot"]


def test_parallel_coords_draws_each_members_weights_in_the_labels_block(fitted):
    fitted.uns["cell_type_colors"] = ["red", "green", "blue"]
    ax = rv.pl.parallel_coords(fitted, n_features=3, show=False)
    assert blocks(ax) == top(fitted, 3)
    weights = rv.get.weights(fitted).sel(group="type1")
    np.testing.assert_allclose(lines(ax, "type1")[:, 1:-1, 1], weights.sel(feature=blocks(ax)["type1"]))
    other_segments, members = ax.collections[2:4]
    expected = weights.sel(feature=blocks(ax)["type2"]).median("member")
    np.testing.assert_allclose(other_segments.get_segments()[1][1:-1], np.column_stack([[6, 7, 8], expected]))
    assert tuple(members.get_color()[0][:3]) == mpl.colors.to_rgb("green")


def test_parallel_coords_draws_named_features_for_every_label(fitted):
    features = ["gene003", "gene001"]
    ax = rv.pl.parallel_coords(fitted, features=features)
    np.testing.assert_allclose(lines(ax, "type2")[..., 1], rv.get.weights(fitted).sel(group="type2", feature=features))


def test_a_label_keeps_its_colour_in_a_comparison(fitted):
    rv.tl.compare(fitted, "type2", "type0")
    before, after = (rv.pl.ranked_weights(fitted, "type2", key=key) for key in ("resvae", "resvae_compare"))
    np.testing.assert_array_equal(before.lines[0].get_color(), after.lines[0].get_color())


@pytest.mark.parametrize("name", [*BY_GROUP, "chord", "upset"])
def test_noise_is_not_drawn(noise, name):
    ax = getattr(rv.pl, name)(noise)
    assert notes(ax) == "No feature is selected for any of the 3 labels."
    assert not ax.has_data()
    if name in BY_GROUP:
        assert getattr(rv.pl, name)(noise, selected=False).has_data()


@pytest.mark.parametrize("name", BY_GROUP)
def test_a_label_without_a_set_is_named(fitted, name):
    fitted.uns["resvae"]["selection"]["selected"][0, 1] = False
    assert notes(getattr(rv.pl, name)(fitted)) == "No feature is selected for type1."


def test_andrews_curves_are_the_fourier_series(fitted):
    features = ["gene001", "gene002", "gene003"]
    t, drawn = lines(rv.pl.andrews_curves(fitted, features=features, show=False), "type0")[2].T
    a, b, c = rv.get.weights(fitted).sel(group="type0", feature=features, member=2).values
    np.testing.assert_allclose(drawn, a / 2**0.5 + b * np.sin(t) + c * np.cos(t), atol=1e-6)


@pytest.mark.parametrize("member", [None, 1])
def test_heatmap(fitted, member):
    ax = rv.pl.heatmap(fitted, member=member, n_features=1000, selected=False, show=False)
    weights = rv.get.weights(fitted).sel(feature=ticks(ax.xaxis))
    assert weights.sizes["feature"] == 3 * 300
    np.testing.assert_allclose(ax.images[0].get_array(), weights.median("member") if member is None else weights[1])


def test_member_heatmap_groups_members_by_their_settings(adata):
    run(adata, n_members=4, config=[rv.Config.linear(floor=2e-4), rv.Config.linear(floor=1e-4)])
    ax = rv.pl.member_heatmap(adata, "type2", show=False)
    assert ticks(ax.yaxis) == ["floor=0.0001", "floor=0.0002"]
    expected = rv.get.weights(adata).sel(group="type2", feature=ticks(ax.xaxis), member=[1, 3, 0, 2])
    np.testing.assert_allclose(ax.images[0].get_array(), expected)


def test_member_heatmap_numbers_members_that_are_alike(fitted):
    assert ticks(rv.pl.member_heatmap(fitted, "type0").yaxis) == ["0", "1", "2"]


@pytest.mark.parametrize(("direction", "index"), [("up", -7), ("down", 6)])
def test_ranked_weights_marks_each_members_cutoff(fitted, direction, index):
    rv.tl.select(fitted, cutoff=7, fdr=None)
    ax = rv.pl.ranked_weights(fitted, "type0", direction=direction, show=False)
    seventh = np.sort(rv.get.weights(fitted).sel(group="type0"))[:, index]
    np.testing.assert_allclose(ax.collections[0].get_offsets(), np.column_stack([[7] * 3, seventh]))
    np.testing.assert_allclose(lines(ax, "type0")[:, 6, 1], seventh)
    assert ax.lines[0].get_xdata()[0] == len(rv.get.features(fitted, "type0", direction=direction))


def test_training_curves_need_a_history(fitted):
    with pytest.raises(ValueError, match="no training history"):
        rv.pl.training_curves(fitted)


def test_training_curves_draw_each_member_relative_to_its_first_epoch(adata):
    fitted = run(adata, config=rv.Config(max_epochs=4))
    curves = np.array([line.get_xydata() for line in rv.pl.training_curves(fitted, "reconstruction").lines])
    losses = read_result(fitted, "resvae").history.pivot(index="member", columns="epoch", values="reconstruction")
    assert curves[..., 0].tolist() == [[1, 2, 3, 4]] * 3
    np.testing.assert_allclose(curves[..., 1], losses.div(losses[0], axis=0))
    with pytest.raises(ValueError, match="plateau"):
        rv.pl.training_curves(fitted, "validation")


@pytest.mark.parametrize("name", BY_GROUP)
def test_plots_take_a_modality_an_axes_and_any_label(mdata, name):
    for adata in mdata.mod.values():
        adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(["$\\bad$", "_naïve/β", "long " * 30])
    run(mdata, n_members=1, cutoff=5, fdr=None)
    with pytest.raises(ValueError, match="modality="):
        getattr(rv.pl, name)(mdata)
    ax = plt.subplots()[1]
    assert getattr(rv.pl, name)(mdata, modality="atac", ax=ax, show=False) is ax
    assert "_naïve/β" in all_text(ax)


def test_plotting_needs_neither_scanpy_nor_torch(fitted, tmp_path):
    fitted.write_h5ad(tmp_path / "fitted.h5ad")
    code = "import sys, anndata, resvae as rv; rv.pl.dotplot(anndata.read_h5ad('fitted.h5ad')); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert {"scanpy", "torch", "matplotlib"} & set(imported.stdout.split()) == {"matplotlib"}
