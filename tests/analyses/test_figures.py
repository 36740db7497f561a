import matplotlib.pyplot as plt
import numpy as np
import pytest
from drawn import ticks
from helpers import run, sets

import resvae as rv


@pytest.fixture
def overlapping(marked):
    """Sets so long that they overlap."""
    rv.tl.select(marked, cutoff=120, fdr=None)
    return marked


def test_overlap_heatmap(overlapping):
    rv.tl.overlap(overlapping)
    selected_sets, ax = sets(overlapping), rv.pl.overlap(overlapping, value="n_shared")
    drawn = ax.images[0].get_array()
    assert drawn[0, 2] == len(selected_sets["type0"] & selected_sets["type2"]) > 0
    assert drawn.mask.tolist() == np.eye(3, dtype=bool).tolist()
    rv.tl.overlap(overlapping, "wilcoxon")
    ax = rv.pl.overlap(overlapping, "type1")
    expected = rv.get.table(overlapping, "overlap").query("group_a == 'type1'")["jaccard"]
    np.testing.assert_allclose(ax.images[0].get_array()[0], expected)


def test_venn(overlapping):
    a, b, _ = sets(overlapping).values()
    counts = [int(text.get_text()) for text in rv.pl.venn(overlapping, ["type0", "type1"]).texts]
    assert counts == [len(a - b), len(b - a), len(a & b)]
    assert sum(int(text.get_text()) for text in rv.pl.venn(overlapping).texts) == len(
        set().union(*sets(overlapping).values())
    )
    with pytest.raises(ValueError, match="upset"):
        rv.pl.venn(overlapping, "type0")


def test_venn_across_results_keeps_an_empty_set(marked):
    rv.tl.overlap(marked, {"type0": []})
    ax = rv.pl.venn(marked, "type0", overlap="overlap")
    assert [text.get_text() for text in ax.get_legend().texts] == ["resvae: type0", "other: type0"]
    assert [int(text.get_text()) for text in ax.texts] == [len(sets(marked)["type0"]), 0, 0]


def test_upset(overlapping):
    selected_sets, ax = list(sets(overlapping).values()), rv.pl.upset(overlapping)
    dots = np.asarray(ax.collections[-1].get_offsets())
    for column, height in enumerate(ax.containers[0].datavalues):
        inside = np.isin(ax.get_yticks(), dots[dots[:, 0] == column, 1])
        assert height == sum(
            [feature in one for one in selected_sets] == inside.tolist() for feature in set().union(*selected_sets)
        )
    assert ax.containers[0].datavalues.sum() == len(set().union(*selected_sets))


def test_chord(overlapping):
    overlapping.uns["resvae"]["selection"]["selected"][0, 1, :150] = False
    a, b, _ = sets(overlapping).values()
    ax = rv.pl.chord(overlapping, ["type0", "type1"])
    arcs = [np.ptp(patch.get_path().vertices[:, 0]) for patch in ax.patches if patch.get_facecolor()[3] == 1]
    assert arcs[0] / arcs[-1] == pytest.approx(len(a) / len(b), rel=0.01)
    assert [text.get_text() for text in ax.texts] == ["type0", "type1"]
    assert len(ax.collections[0].get_paths()) == 1
    thinned = rv.pl.chord(overlapping, ["type0", "type1"], min_shared=len(a & b) + 1)
    assert not any(ribbons.get_paths() for ribbons in thinned.collections)


def test_consistency_marks_what_is_flagged(marked):
    decoded = marked.uns["resvae"]["fit"]["decoders"]["values"]
    decoded[2] = decoded[2, :, ::-1].copy()
    rv.tl.consistency(marked)
    ax = rv.pl.consistency(marked)
    np.testing.assert_allclose(ax.images[0].get_array().ravel(), rv.get.table(marked, "consistency")["agreement"])
    assert ticks(ax.xaxis) == ["0", "1", "* 2", "3", "4"]


def test_consistency_does_not_colour_agreement_on_noise(marked):
    marked.uns["resvae"]["selection"]["selected"][0, 1] = False
    rv.tl.consistency(marked)
    ax = rv.pl.consistency(marked)
    assert ax.images[0].get_array().mask.all(axis=1).tolist() == [False, True, False]
    assert ax.texts[0].get_text().split()[-1] == "type1."


def test_split_test_takes_its_tables_name(marked):
    rv.tl.split_test(marked, n_members=3, key_added="mine")
    widths = [bar.get_width() for bar in rv.pl.split_test(marked, "mine").containers[0]]
    np.testing.assert_allclose(widths, rv.get.table(marked, "mine")["jaccard"])


def test_consensus(marked):
    rv.tl.consensus(marked, ["resvae", "wilcoxon"])
    ax, best = rv.pl.consensus(marked, "type1", n_features=4), rv.get.table(marked, "consensus")
    best = best.query("group == 'type1'")[:4]
    np.testing.assert_array_equal(ax.images[0].get_array(), best[["rank_resvae", "rank_wilcoxon"]])
    assert ticks(ax.yaxis) == best["feature"].tolist()


def test_cell_scores(marked):
    rv.tl.score_cells(marked)
    expected = marked.obs.groupby("cell_type", observed=True).mean()
    np.testing.assert_allclose(rv.pl.cell_scores(marked).images[0].get_array(), expected, rtol=1e-5)


@pytest.mark.parametrize("plot", ["overlap", "venn", "upset", "chord", "consistency", "cell_scores"])
def test_modality_factor_odd_names_and_given_axes(mdata, plot):
    obs = mdata["rna"].obs
    obs["cell_type"] = obs["cell_type"].cat.rename_categories({"type0": "x", "type1": "a/b $é^$ " + "long " * 20})
    obs["condition"] = np.where(np.arange(len(obs)) % 2, "x", "y")
    run(mdata, ["rna:condition", "rna:cell_type"], cutoff=20, fdr=None)
    for tool in (rv.tl.overlap, rv.tl.consistency, rv.tl.score_cells):
        tool(mdata, modality="atac")
    figure, given = plt.subplots()
    ax = getattr(rv.pl, plot)(mdata, modality="atac", factor="rna:cell_type", ax=given, show=False)
    figure.canvas.draw()
    assert ax in (given, *given.child_axes)
    names = ticks(ax.yaxis) + [text.get_text() for text in (ax.get_legend() or ax).texts]
    assert sum("…" in name and name.startswith("a/b") for name in names) == 1
    assert not any(name.startswith("y") for name in names)
