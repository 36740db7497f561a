import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pysam
import pytest
from helpers import run

import resvae as rv


def get_texts(labels):
    return [label.get_text() for label in labels]


def test_enrichment_draws_the_significant_terms(paired):
    rv.tl.enrich(
        paired,
        {f"${name}$": genes for name, genes in paired["rna"].var.groupby("marker_of", observed=True).groups.items()},
    )
    given = plt.subplots()[1]
    ax = rv.pl.enrichment(paired, group=["type2", "type0"], ax=given, show=False)
    assert ax is given
    assert get_texts(ax.get_xticklabels()) == ["type2", "type0"]
    assert get_texts(ax.get_yticklabels()) == [r"\$type2\$", r"\$type0\$"]
    best = rv.get.table(paired, "enrich", modality="rna").groupby("group")["pval_adj"].min()
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), [[0, 0], [1, 1]])
    np.testing.assert_allclose(ax.collections[0].get_array(), -np.log10(best[["type2", "type0"]]))
    assert "No term" in rv.pl.enrichment(paired, fdr=0, show=False).texts[0].get_text()


def test_enrichment_skips_other_names_for_the_same_genes(with_sets):
    genes = [f"g{number}" for number in range(500)]
    ribosome, receptor = genes[:20], genes[20:26]
    adata = with_sets(genes, {"x": ribosome + receptor, "y": ribosome[2:], "z": []})
    # The best of these names is the first for x, and the third for y.
    rv.tl.enrich(adata, {f"ribosome {start}": ribosome[start:] for start in range(5)} | {"receptor": receptor})
    ax = rv.pl.enrichment(adata)
    assert [name.split()[0] for name in sorted(get_texts(ax.get_yticklabels()))] == ["receptor", "ribosome"]
    assert len(ax.collections[0].get_offsets()) == 3
    assert ax.texts[0].get_text().split()[-1] == "z."
    assert len(rv.pl.enrichment(adata, max_overlap=1).get_yticks()) == 6


@pytest.mark.parametrize("name", ["annotate_peaks", "mine"])
def test_annotated_peaks_carry_their_gene(paired, name, tmp_path):
    assert "gene" not in rv.get.features(paired)
    rv.tl.annotate_peaks(paired, paired["rna"].var, key_added=name)
    rv.tl.compare(paired, "type0", "type1")
    nearest = rv.get.table(paired, name).set_index("feature")
    for key in ("resvae", "resvae_compare"):
        table = rv.get.features(paired, "type0", modality="atac", key=key).set_index("feature")
        pd.testing.assert_frame_equal(table[["gene", "distance"]], nearest.loc[table.index], check_index_type=False)
        drawn = get_texts(rv.pl.dotplot(paired, "type0", n_features=1, modality="atac", key=key).get_xticklabels())
        assert drawn == [f"{table.index[0]} ({table['gene'].iloc[0]})"]
    rv.io.write_table(paired, tmp_path / "both.tsv")
    written = pd.read_csv(tmp_path / "both.tsv", sep="\t")
    assert written["gene"].notna().tolist() == (written["modality"] == "atac").tolist()
    with pytest.warns(UserWarning, match="left out"):
        rv.tl.consensus(paired, ["resvae", "resvae_compare"], modality="atac")
    peak, gene = rv.pl.consensus(paired).get_yticklabels()[0].get_text().split()
    assert gene == f"({nearest['gene'][peak]})"


def test_peak_tools_take_a_level(paired, data_directory, tmp_path):
    """Two made-up conditions, which are type0 against type1 in one tissue and type2 against type3 in the other."""
    for adata in paired.mod.values():
        codes = adata.obs["cell_type"].cat.codes
        adata.obs["condition"], adata.obs["tissue"] = np.where(codes % 2, "stim", "ctrl"), np.where(codes < 2, "a", "b")
    run(paired, "condition", within="tissue", reference="ctrl")
    genes = paired["rna"].var
    rv.tl.enrich_regions(paired, genes.groupby("marker_of", observed=True).groups, genes, within="b")
    rv.tl.enrich_motifs(paired, data_directory / "motifs.jaspar", genome=data_directory / "genome.fa", within="a")
    assert get_texts(rv.pl.enrichment(paired, "enrich_regions").get_yticklabels()) == ["type3"]
    assert get_texts(rv.pl.enrichment(paired, "enrich_motifs").get_yticklabels())[0] == "type1"
    rv.tl.link_modalities(paired, genes, within="b")
    assert set(genes["marker_of"][get_texts(rv.pl.links(paired).get_yticklabels())]) == {"type3"}
    n_peaks = len(rv.get.features(paired, within="b", modality="atac"))
    rv.tl.annotate_peaks(paired, genes)
    assert get_texts(rv.pl.peak_distances(paired, within="b").get_yticklabels())[1] == f"stim ({n_peaks})"
    rv.io.write_bed(paired, tmp_path / "b.bed", within="b")
    assert len((tmp_path / "b.bed").read_text().splitlines()) == n_peaks > 0


def test_a_missing_or_wrong_table(paired):
    with pytest.raises(ValueError, match="Run the tool"):
        rv.pl.enrichment(paired)
    rv.tl.annotate_peaks(paired, paired["rna"].var)
    with pytest.raises(ValueError, match="not one that this plot draws"):
        rv.pl.enrichment(paired, "annotate_peaks")


def test_peak_distances_are_proportions(with_sets, write):
    peaks = ["1:999-1100", "1:1000-1100", "1:4999-5100", "1:900000-900100"]
    adata = with_sets(peaks, {"x": peaks[:2], "y": []})
    rv.tl.annotate_peaks(adata, write("a.bed", "1\t0\t1\tA\t0\t+"))
    ax = rv.pl.peak_distances(adata, show=False)
    drawn = {bars.get_label(): [bar.get_width() for bar in bars] for bars in ax.containers}
    assert drawn == {"< 1 kb": [0.25, 0.5, 0], "1-5 kb": [0.5, 0.5, 0], "≥ 500 kb": [0.25, 0, 0]}
    assert get_texts(ax.get_yticklabels()) == ["all peaks (4)", "x (2)", "y (0)"]


def test_footprint_draws_a_line_for_each_label(paired, data_directory):
    files = {"motifs": data_directory / "motifs.jaspar", "genome": data_directory / "genome.fa"}
    rv.tl.footprint(paired, data_directory / "fragments.tsv.gz", motif="type1", **files)
    paired.uns["cell_type_colors"] = ["black", "red", "black", "black"]
    profile = rv.get.table(paired, "footprint", modality="atac").query("group == 'type1'")
    line = rv.pl.footprint(paired, smooth=1, correct=False, show=False).lines[1]
    np.testing.assert_allclose(line.get_xydata(), profile[["position", "enrichment"]])
    np.testing.assert_array_equal(line.get_color(), [1, 0, 0, 1])
    (line,) = rv.pl.footprint(paired, group="type1", smooth=3, show=False).lines
    assert line.get_ydata()[1] == pytest.approx(profile.eval("enrichment / expected")[:3].mean())


def test_links_draws_both_modalities(paired):
    rv.tl.link_modalities(paired, paired["rna"].var)
    ax = rv.pl.links(paired, n_links=2, show=False)
    drawn, labels = ax.images[0].get_array(), np.repeat(range(4), 2)
    np.testing.assert_array_equal(drawn[:, :4].argmax(axis=1), labels)
    np.testing.assert_array_equal(drawn[:, 5:].argmax(axis=1), labels)
    rows = zip(get_texts(ax.get_yticklabels()), get_texts(ax.child_axes[0].get_yticklabels()), strict=True)
    pairs = rv.get.table(paired, "link_modalities_pairs", modality="rna")
    assert set(rows) <= set(zip(pairs["gene"], pairs["peak"], strict=True))

    rv.tl.select(paired, cutoff=1, modality="rna")
    with pytest.raises(ValueError, match="no table 'link_modalities'"):
        rv.pl.links(paired)


def test_footprint_of_many_labels_colours_the_best_measured(with_sets, write):
    adata = with_sets(["1:0-500"], {f"t{number}": [] for number in range(12)})
    lines = "".join(f"1\t20\t180\tt{number}-1\n" * number for number in range(12))
    fragments = pysam.tabix_index(str(write("fragments.tsv", lines)), preset="bed")
    rv.tl.footprint(adata, fragments, sites=write("sites.bed", "1\t95\t105"))
    ax = rv.pl.footprint(adata, show=False)
    assert get_texts(ax.get_legend().get_texts()) == [*(f"t{number}" for number in range(6, 12)), "other labels"]
    assert len(ax.lines) == 12
