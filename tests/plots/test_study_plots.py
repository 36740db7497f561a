import numpy as np
import pandas as pd
import pytest
from drawn import blocks, dots, lines, notes, ticks
from helpers import everything, saved_and_read

import resvae as rv

SHARED, SPECIFIC = ({f"g{number}" for number in range(start, start + 5)} for start in (0, 5))


@pytest.mark.parametrize("key", ["resvae", "unpaired"])
def test_response_separates_shared_from_specific_genes(study, key):
    ax = rv.pl.response(study, n_features=5, key=key)
    assert {name: set(genes) for name, genes in blocks(ax).items()} == {"shared": SHARED, "Mono": SPECIFIC}
    assert (ticks(ax.yaxis), ax.get_title("left")) == (["shared", "B", "Mono", "T"], "stim against ctrl")
    assert notes(ax) == "No feature is specific for B, T."
    for level, folds, _, rings in zip([None, "B", "Mono", "T"], *dots(ax), strict=True):
        table = everything(study, group="stim", within=level, key=key).set_index("feature").loc[ticks(ax.xaxis)]
        np.testing.assert_allclose(folds, table["log2fc"])
        assert rings.tolist() == table["selected"].tolist()


def test_response_of_the_other_label_is_the_mirror_image(study):
    up, down = (rv.pl.response(study, label, features=["g0", "g5"], key="unpaired") for label in ("stim", "ctrl"))
    np.testing.assert_allclose(dots(up)[0], -dots(down)[0], atol=1e-4)


def test_samples_draws_each_donors_mean_and_joins_the_pairs(study):
    ax = rv.pl.samples(study, "g5", within="Mono")
    cells = study.obs.assign(value=1e4 * study.X[:, 5] / study.X.sum(axis=1)).query("cell_type == 'Mono'")
    expected = cells.pivot_table("value", "donor", "condition", observed=True)
    # The responding genes take a fifth of the library, and the fit undoes that.
    np.testing.assert_allclose(lines(ax, "pairs")[..., 1], expected, rtol=0.2)
    np.testing.assert_allclose(np.std(lines(ax, "pairs")[..., 1] / expected, axis=0), 0, atol=0.03)
    assert ticks(ax.xaxis) == ["ctrl", "stim"]
    hollow = (ax.collections[1].get_facecolors() == 1).all(axis=1)
    assert hollow.tolist() == ([False] * 5 + [True]) * 2
    assert [(text.get_text(), text.get_position()[0]) for text in ax.texts[:-1]] == [("↑", 1)]


def test_samples_of_all_levels_that_are_not_paired(study):
    ax = rv.pl.samples(study, "g5", key="unpaired")
    assert ticks(ax.xaxis) == ["B", "Mono", "T"]
    assert (len(lines(ax, "pairs")), len(ax.collections[1].get_offsets())) == (0, 36)
    assert [text.get_text() for text in ax.texts[:-1]] == ["↓", "↑"]
    assert not rv.pl.samples(study, "g199").collections[1].get_offsets()[:, 1].any()


def test_samples_names_the_donors_on_a_log_axis(study):
    ax = rv.pl.samples(study, "g5")
    assert ax.get_yscale() == "log"
    assert [text.get_text() for text in ax.get_legend().texts] == ["ctrl", "stim", *"abcdef"]
    assert len({path.vertices.tobytes() for path in ax.collections[1].get_paths()}) == 6


@pytest.mark.parametrize("name", ["parallel_coords", "heatmap", "dotplot"])
def test_plots_show_a_levels_set(study, name):
    assert set(ticks(getattr(rv.pl, name)(study, within="Mono").xaxis)) == SHARED | SPECIFIC
    assert set(ticks(getattr(rv.pl, name)(study, within="B").xaxis)) == SHARED


def test_a_table_remembers_its_level(study, tmp_path):
    rv.tl.enrich(study, {"shared": SHARED, "specific": SPECIFIC}, within="Mono")
    rv.tl.enrich(study, {"shared": SHARED, "specific": SPECIFIC}, within="B", key_added="b")
    study = saved_and_read(study, tmp_path / "study.h5ad")
    ax = rv.pl.enrichment(study)
    assert (ax.get_title("left"), set(ticks(ax.yaxis))) == ("within Mono", {"shared", "specific"})
    assert ticks(rv.pl.enrichment(study, "b", within="B").yaxis) == ["shared"]
    rv.io.write_table(study, tmp_path / "b.csv", name="b", group="stim")
    assert pd.read_csv(tmp_path / "b.csv")["within"].tolist() == ["B", "B"]
    with pytest.raises(ValueError, match="made for 'Mono'"):
        rv.pl.enrichment(study, within="B")
    with pytest.raises(ValueError, match="made for 'B'"):
        rv.io.write_table(study, tmp_path / "b.csv", name="b", within="T")


def test_overlap_within_a_level(study):
    rv.tl.overlap(study, "unpaired", within="Mono")
    assert rv.get.table(study, "overlap").query("group_b == 'stim'")["n_shared"].tolist() == [10]
    assert rv.pl.overlap(study).get_title("left") == "within Mono"
    assert notes(rv.pl.venn(study, "stim", overlap="overlap")).split()[-1] == "10"
    rv.tl.overlap(study, {"mine": SPECIFIC}, within="B", n_features=5)
    assert rv.get.table(study, "overlap")[["n_a", "n_shared"]].to_numpy().tolist() == [[5, 0]]


def test_exports_name_the_level_and_the_replicates(study, tmp_path):
    rv.io.write_gmt(study, tmp_path / "sets.gmt", within="Mono")
    name, description, *genes = (tmp_path / "sets.gmt").read_text().rstrip().split("\t")
    assert (name, set(genes)) == ("stim", SHARED | SPECIFIC)
    assert description == "resvae up within Mono (replicates: donor: 5, paired)"
    rv.io.write_table(study, tmp_path / "sets.xlsx", within="Mono")
    sheet = pd.read_excel(tmp_path / "sets.xlsx", "stim")
    assert set(sheet["feature"][sheet["specific"]]) == SPECIFIC
    assert sheet[["within", "replicates"]].drop_duplicates().to_numpy().tolist() == [["Mono", "donor: 5, paired"]]


def test_bad_input(study, fitted):
    for call, message in [
        (lambda: rv.pl.response(fitted), "Pass within="),
        (lambda: rv.pl.samples(fitted, "gene001"), "Pass sample_key="),
        (lambda: rv.pl.samples(study, ["g1", "g2"]), "one feature"),
        (lambda: rv.pl.samples(study, "g1", within="Rare"), "lacks the labels"),
        (lambda: rv.pl.heatmap(study, within="mono"), "Did you mean 'Mono'"),
        (lambda: rv.pl.response(study, ["stim", "ctrl"], key="unpaired"), "one label"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
