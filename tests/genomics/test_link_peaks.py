import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from helpers import run, saved_and_read
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import resvae as rv
from resvae._data.design import read_design
from resvae._genomics.annotation import CHROMOSOME_SPAN
from resvae._genomics.link_design import LinkDesign
from resvae._genomics.link_null import adjust_weighted, draw_matched_peaks
from resvae._genomics.links import MemberLatents, score_pairs


@pytest.fixture(scope="module", autouse=True)
def _small_null():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("resvae.tl._link_peaks._NULL_PAIR_COUNT", 200_000)
        yield


def run_link_peaks(mdata, genes=None, **options):
    rv.tl.link_peaks(mdata, mdata["rna"].var if genes is None else genes, **{"max_distance": 50_000} | options)
    return rv.get.table(mdata, "peak_links")


def is_planted(mdata, table):
    peaks = mdata["atac"].var.loc[table["peak"]]
    return (peaks["gene"].to_numpy() == table["gene"].to_numpy()) & peaks["marker_of"].notna().to_numpy()


@pytest.fixture(scope="module")
def _coupled():
    mdata = run(rv.datasets.multiome(coupling=0.7), n_members=4)
    run_link_peaks(mdata)
    return mdata


@pytest.fixture
def coupled(_coupled):
    return _coupled.copy()


def test_planted_links_are_found_with_their_label(coupled):
    table = rv.get.table(coupled, "peak_links")
    planted, is_link = is_planted(coupled, table), table["pval_adj"] <= 0.05
    assert is_link[planted].mean() > 0.85
    assert planted[is_link].mean() > 0.9
    links = table[is_link & planted]
    assert (links["group"].to_numpy() == coupled["rna"].var["marker_of"][links["gene"]].to_numpy()).mean() > 0.95
    assert links["holds_within"].mean() > 0.9
    assert links["confidence"].mean() > 0.9 > 0.05 > table["confidence"][~planted].mean()
    assert table["score"].is_monotonic_decreasing
    assert table["distance"].abs().max() <= 50_000


def test_a_shared_label_does_not_hold_within_labels():
    mdata = run(rv.datasets.multiome(fold=8))
    table = run_link_peaks(mdata)
    planted = table[is_planted(mdata, table)]
    assert (planted["pval"] < 0.01).mean() > 0.8
    assert planted["holds_within"].mean() < 0.12


def test_permuted_positions_give_uniform_pvalues(coupled):
    genes = coupled["rna"].var
    table = run_link_peaks(coupled, genes.set_axis(np.random.default_rng(0).permutation(genes.index)))
    assert (table["pval_adj"] <= 0.05).sum() <= 4  # about three genes stay near their own peaks
    for column in ("pval", "pval_within"):
        for level in (0.01, 0.05, 0.5):
            assert (table[column] <= level).mean() == pytest.approx(level, rel=0.3)


@pytest.mark.parametrize("parameter", ["sample_key", "batch_key"])
def test_donors_and_batches_create_no_links(parameter):
    """Each donor has its own genes and peaks, at the same loci, and its own proportions of the labels."""
    mdata, rng = rv.datasets.multiome(fold=6), np.random.default_rng(0)
    donors = mdata.obs["cell_type"].cat.codes.to_numpy()
    for adata in mdata.mod.values():
        adata.obs["origin"] = pd.Categorical(donors.astype(str))
    labels = np.where(rng.random(mdata.n_obs) < 0.2 + 0.2 * donors, "a", "b")
    for holder in (mdata, *mdata.mod.values()):
        holder.obs["cell_type"] = pd.Categorical(labels)
    unadjusted = run_link_peaks(run(mdata, sample_key=None))
    assert (unadjusted["pval_adj"] <= 0.05).sum() > 100
    table = run_link_peaks(run(mdata, **{"sample_key": None, parameter: "origin"}))
    assert (table["pval_adj"] <= 0.05).sum() <= 1
    assert table["holds_within"][is_planted(mdata, table)].mean() < 0.12


def test_cells_are_paired_by_name(coupled):
    rna, atac = coupled["rna"][:-20], coupled["atac"][20:]
    shared = rna.obs_names.intersection(atac.obs_names)
    expected = run_link_peaks(md.MuData({"rna": rna[shared].copy(), "atac": atac[shared].copy()}))
    table = run_link_peaks(md.MuData({"rna": rna[::-1].copy(), "atac": atac.copy()}))
    assert table.attrs["n_cells"] == len(shared)
    scores = expected.merge(table, on=["gene", "peak"])
    assert len(scores) == len(expected)
    assert scores["score_x"].corr(scores["score_y"]) > 0.999


def test_backed_log_normalised_data_give_the_same_links(coupled, tmp_path):
    expected = rv.get.table(coupled, "peak_links")
    counts = coupled["rna"].X
    coupled["rna"].X = sparse.csr_matrix(counts.multiply(1e4 / counts.sum(axis=1))).log1p()
    coupled.write_h5mu(tmp_path / "a.h5mu")
    backed = md.read_h5mu(tmp_path / "a.h5mu", backed=True)
    pd.testing.assert_frame_equal(rv.get.table(backed, "peak_links"), expected)
    table = run_link_peaks(backed).merge(expected, on=["gene", "peak"])
    np.testing.assert_allclose(table["score_x"], table["score_y"], atol=1e-4)


def test_scores_equal_dense_least_squares(monkeypatch):
    monkeypatch.setattr("resvae._genomics.link_products._MIN_BLOCK_SIZE", 50)
    rng, cell_count = np.random.default_rng(0), 120
    obs = pd.DataFrame({"label": rng.choice(list("abc"), cell_count), "batch": rng.choice(list("xy"), cell_count)})
    design = read_design(ad.AnnData(obs=obs.rename(index=str)), None, ["label"], batch_keys=["batch"])
    sizes, latent = rng.lognormal(7, 0.4, (cell_count, 2)), rng.normal(size=(cell_count, 2))
    y, x = (rng.poisson(np.exp(0.5 * latent[:, :1]), (cell_count, count)).astype(np.float32) for count in (3, 5))
    link_design = LinkDesign.from_design(design, np.arange(cell_count), sizes)
    genes, peaks = np.divmod(np.arange(15), 5)
    # The members' latent values differ by a linear map.
    members = MemberLatents(np.array([latent, latent @ rng.normal(size=(2, 2))]), rng.random((2, cell_count)) < 0.5)
    scores = score_pairs(
        sparse.csr_array(y),
        map(sparse.csr_array, np.array_split(x, 3)),
        link_design,
        members,
        genes=genes,
        peaks=peaks,
        matched_peaks=rng.integers(5, size=(3, 5)),
        peak_bins=np.zeros(5, int),
        thread_count=2,
    )

    def remove(values, *columns):
        matrix = np.hstack(columns, dtype=float)
        return values - matrix @ np.linalg.lstsq(matrix, values)[0]

    labels, depth = pd.get_dummies(obs["label"]).to_numpy(), np.hstack([np.log(sizes), np.log(sizes) ** 2])
    nuisance = np.hstack([pd.get_dummies(obs["batch"]), depth])
    within = [pd.get_dummies(obs["label"] + obs["batch"]), *(labels * term[:, None] for term in depth.T)]
    y0, x0 = remove(y, nuisance), remove(x, nuisance)
    decoded = y0 - remove(y, nuisance, labels, remove(latent, *within))
    expected = decoded.T @ x0 / np.outer(np.linalg.norm(y0, axis=0), np.linalg.norm(x0, axis=0))
    np.testing.assert_allclose(scores["score"], expected.ravel(), atol=1e-4)
    y1, x1 = remove(y, *within), remove(x, nuisance, labels)
    expected = y1.T @ x1 / np.outer(np.linalg.norm(y1, axis=0), np.linalg.norm(x1, axis=0))
    np.testing.assert_allclose(scores["score_within"], expected.ravel(), atol=1e-4)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 50), st.integers(0, 1)), min_size=1, max_size=12))
def test_matched_peaks_are_all_the_distant_ones_of_the_bin(peaks):
    chromosomes, offsets, bins = np.array(peaks).T
    matched = draw_matched_peaks(chromosomes * CHROMOSOME_SPAN + offsets, bins, 300, 10, np.random.default_rng(0))
    for peak, draws in enumerate(matched.T):
        is_distant = chromosomes != chromosomes[peak] if np.ptp(chromosomes) else abs(offsets - offsets[peak]) > 10
        assert set(draws) == (set(np.flatnonzero(is_distant & (bins == bins[peak]))) or {-1})


def test_weights_gain_power_and_control_the_false_discovery_rate():
    rng, bins, proportions, gains = np.random.default_rng(0), (np.arange(4000) < 200).astype(int), [], []
    for _ in range(50):
        is_true = rng.random(4000) < 0.3 * bins
        pvalues = rng.random(4000) * np.where(is_true, 0.005, 1)
        weighted, plain = (adjust_weighted(pvalues, codes, np.arange(4000) % 10) <= 0.05 for codes in (bins, 0 * bins))
        proportions.append((weighted & ~is_true).sum() / max(weighted.sum(), 1))
        gains.append((weighted & is_true).sum() - (plain & is_true).sum())
    assert np.mean(proportions) < 0.05
    assert np.mean(gains) > 40


def test_bedpe(coupled, tmp_path):
    links = rv.get.table(saved_and_read(coupled, tmp_path / "a.h5mu"), "peak_links").query("pval_adj <= 0.05")
    rv.io.write_bedpe(coupled, tmp_path / "links.bedpe.gz")
    written = pd.read_table(tmp_path / "links.bedpe.gz", header=None)
    peaks = written[0] + ":" + written[1].astype(str) + "-" + written[2].astype(str)
    assert sorted(zip(written[6], peaks, strict=True)) == sorted(zip(links["gene"], links["peak"], strict=True))
    genes = coupled["rna"].var.loc[written[6]]
    assert written[9].tolist() == genes["strand"].tolist()
    assert written[4].tolist() == genes["start"].where(genes["strand"] == "+", genes["end"] - 1).tolist()
    rv.io.write_bedpe(coupled, tmp_path / "none.bedpe", fdr=0)
    assert not (tmp_path / "none.bedpe").read_text()


def test_the_locus_plot(coupled):
    table = rv.get.table(coupled, "peak_links")
    gene, label = table.loc[0, ["gene", "group"]]
    ax = rv.pl.peak_links(coupled, gene, show=False)
    arcs = {line.get_label(): line.get_xdata() for line in ax.lines if line.get_label().startswith("chr")}
    assert set(arcs) == set(table.query("gene == @gene and pval_adj <= 0.05")["peak"])
    assert arcs[table["peak"][0]][[0, -1]] == pytest.approx(
        [table["tss"][0], int(table["peak"][0].split("-")[1]) - 200]
    )
    names = [tick.get_text() for tick in ax.get_yticklabels()]
    assert names[np.argmax([track[0].get_height() for track in ax.containers[:4]])] == label
    assert names[np.argmax([bar.get_width() for bar in ax.child_axes[0].patches])] == label
    assert "0 of" in rv.pl.peak_links(coupled, gene, fdr=0, show=False).get_title("left")
    with pytest.raises(ValueError, match="Did you mean"):
        rv.pl.peak_links(coupled, gene.upper())


def test_identifiers_are_matched_and_shown_by_symbol(tmp_path):
    mdata = rv.datasets.multiome((80, 60), n_genes=100, coupling=0.8)
    rna, genes = mdata["rna"].copy(), mdata["rna"].var
    rna.var = genes.assign(feature_name=genes.index).set_axis([f"ENSG{index:011}.2" for index in range(100)])
    mdata = run(md.MuData({"rna": rna, "atac": mdata["atac"]}))
    sets = genes.groupby("marker_of", observed=True).groups
    for annotation in (genes, rna.var, rna.var.drop(columns="feature_name").rename(index=lambda name: name[:-2])):
        table = run_link_peaks(mdata, annotation, max_distance=10_000)
        assert table["symbol"].tolist() == rna.var["feature_name"][table["gene"]].tolist()
        rv.tl.annotate_peaks(mdata, annotation)
        assert rv.get.table(mdata, "annotate_peaks")["gene"].tolist() == mdata["atac"].var["gene"].tolist()
        rv.tl.enrich_regions(mdata, sets, annotation)
    for gene in table.loc[0, ["gene", "symbol"]]:
        assert rv.pl.peak_links(mdata, gene, show=False).get_title("left").startswith(table["symbol"][0])
    rv.tl.link_modalities(mdata, genes)
    assert rv.pl.links(mdata, show=False).get_yticklabels()[0].get_text() in genes.index
    rv.tl.enrich(mdata, sets)
    by_symbol = rv.get.table(mdata, "enrich")
    assert set(by_symbol["genes"][0].split(";")) <= set(sets["type0"])
    for symbols in (True, False):
        rv.io.write_gmt(mdata, tmp_path / "a.gmt", modality="rna", symbols=symbols)
        assert ("ENSG" in (tmp_path / "a.gmt").read_text()) != symbols
        rv.tl.enrich(mdata, tmp_path / "a.gmt")
        assert rv.get.table(mdata, "enrich").query("group == term")["genes"].str.startswith("gene").all()


def test_invalid_input_names_the_cause(coupled):
    with pytest.raises(ValueError, match=r"max_distance must be.*-1"):
        run_link_peaks(coupled, max_distance=-1)
    with pytest.raises(ValueError, match="No modelled peak is within max_distance=50000"):
        run_link_peaks(coupled, coupled["rna"].var.eval("start = start + 90_000_000\nend = end + 90_000_000"))
    with pytest.raises(ValueError, match="needs a MuData"):
        rv.tl.link_peaks(coupled["atac"], coupled["rna"].var)
    coupled["rna"].obs_names = "other-" + coupled["rna"].obs_names
    with pytest.raises(ValueError, match=r"share 0.*link_modalities"):
        run_link_peaks(coupled)


def test_latent_values_find_a_gradient_within_labels():
    """The labels merge the simulated types in pairs, so only the free latent values separate a pair."""
    mdata = rv.datasets.multiome((150, 150, 150, 150), n_genes=300, fold=6)
    for holder in (mdata, *mdata.mod.values()):
        holder.obs["merged"] = pd.Categorical((holder.obs["cell_type"].cat.codes // 2).astype(str))
    scores = []
    for config in (rv.Config.linear(), rv.Config()):
        table = run_link_peaks(run(mdata, "merged", config=config, n_members=2))
        scores.append(table["score"][is_planted(mdata, table)].mean())
    assert scores[1] > 1.5 * scores[0]
