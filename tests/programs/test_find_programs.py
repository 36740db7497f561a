"""`find_programs` on simulations with known programs."""

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from simulate_programs import draw_active_cells, list_program_genes, simulate_programs
from sklearn.metrics import roc_auc_score

import resvae as rv
from resvae._ensemble import programs as program_runs

KEY = "resvae_programs"
COMMON, RARE = draw_active_cells(0.4, 0), draw_active_cells(0.06, 1)
IN_ONE_DONOR = np.arange(600) < 150
DOUBLETS = draw_active_cells(0.1, 2) & (np.arange(600) % 3 > 0)


def find_best_program(data, is_active):
    """Return the name and the AUROC of the program that separates these cells best."""
    scores = data.obsm[KEY].apply(lambda usage: roc_auc_score(is_active, usage))
    return scores.idxmax(), scores.max()


def get_genes(data, program, **options):
    return set(rv.get.features(data, program, key=KEY, **options)["feature"])


def get_table(data, **options):
    return rv.get.table(data, "programs", key=KEY, **options).set_index("group")


@pytest.fixture(scope="module")
def fitted():
    adata = simulate_programs([COMMON, RARE, IN_ONE_DONOR])
    counts = adata.X.toarray()
    counts[DOUBLETS] += counts[::3][: DOUBLETS.sum()]
    adata.X = sparse.csr_matrix(counts)
    rv.tl.find_programs(adata, "cell_type")
    return adata


@pytest.mark.parametrize(("index", "is_active"), list(enumerate([COMMON, RARE, IN_ONE_DONOR])))
def test_recovers_genes_and_usage(fitted, index, is_active):
    program, auroc = find_best_program(fitted, is_active)
    assert auroc > 0.98
    assert len(get_genes(fitted, program) ^ list_program_genes(index)) <= 2
    assert get_table(fitted).loc[program, "active_fraction"] == pytest.approx(is_active.mean(), rel=0.3)
    assert rv.get.features(fitted, program, key=KEY)["log2fc"].median() == pytest.approx(2, abs=0.4)


def test_reports_each_program_once(fitted):
    assert (
        fitted.obsm[KEY].columns.tolist() == get_table(fitted).index.tolist() == [f"program_{n}" for n in (1, 2, 3, 4)]
    )


def test_marks_only_doublets_as_another_label(fitted):
    resembles = get_table(fitted)["resembles"]
    assert resembles[resembles != ""].to_dict() == {find_best_program(fitted, DOUBLETS)[0]: "type0"}


def test_counts_the_donors_that_have_a_program(fitted):
    table = get_table(fitted)[["n_samples", "holds_across_samples"]]
    assert table.loc[find_best_program(fitted, COMMON)[0]].tolist() == [4, True]
    assert table.loc[find_best_program(fitted, IN_ONE_DONOR)[0]].tolist() == [1, False]


def test_result_survives_a_file_and_scores_new_cells(fitted, tmp_path):
    fitted.write_h5ad(tmp_path / "programs.h5ad")
    reference, program = ad.read_h5ad(tmp_path / "programs.h5ad"), find_best_program(fitted, COMMON)[0]
    pd.testing.assert_frame_equal(get_table(reference), get_table(fitted))
    is_active = draw_active_cells(0.3, 5)
    query = simulate_programs([is_active])
    rv.tl.score_cells(query, reference, key=KEY)
    assert roc_auc_score(is_active, query.obs[f"score_cells_{program}"]) > 0.95


def test_plot_shows_activity_by_label(fitted):
    ax = rv.pl.programs(fitted, "donor", show=False)
    row = fitted.obsm[KEY].columns.get_loc(find_best_program(fitted, IN_ONE_DONOR)[0])
    np.testing.assert_allclose(ax.images[0].get_array()[row], [1, 0, 0, 0], atol=0.25)
    captions = [text.get_text() for text in ax.child_axes[0].get_yticklabels()]
    assert captions[row].split(", ")[0] in list_program_genes(2)
    assert sum("(like type0)" in caption for caption in captions) == 1
    assert rv.pl.programs(fitted, show=False).get_xticklabels()[0].get_text() == "type0"


def test_is_reproducible_from_disk_with_other_threads(fitted, tmp_path):
    fitted.write_h5ad(tmp_path / "counts.h5ad")
    backed = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    rv.tl.find_programs(backed, "cell_type", n_jobs=2)
    pd.testing.assert_frame_equal(backed.obsm[KEY], fitted.obsm[KEY])


def test_permuted_genes_give_no_program():
    adata, rng = simulate_programs([COMMON]), np.random.default_rng(0)
    counts = adata.X.toarray()
    counts[:, 30] *= rng.lognormal(3, 1.5, 600).round()  # it dominates the library size
    for start in range(3):
        counts[start::3] = rng.permuted(counts[start::3], axis=0)
    adata.X = counts
    with pytest.warns(UserWarning, match="No program"):
        rv.tl.find_programs(adata, "cell_type")
    assert adata.obsm[KEY].shape == (600, 0)
    assert rv.get.features(adata, key=KEY).empty
    with pytest.raises(ValueError, match="holds no program"):
        rv.pl.programs(adata)


def test_library_size_is_no_program():
    adata = simulate_programs([COMMON], depth_sd=0.9)
    counts = adata.X.toarray()
    counts[:, 100:130] = np.random.default_rng(0).poisson(3, (600, 30))  # the same amount at any depth
    adata.X = counts
    rv.tl.find_programs(adata, "cell_type")
    assert adata.obsm[KEY].shape[1] == 1
    assert find_best_program(adata, COMMON)[1] > 0.95


@pytest.mark.parametrize("has_equal_totals", [False, True])
def test_program_that_changes_the_library_size_is_kept(has_equal_totals):
    adata = simulate_programs([COMMON], fold=10, depth_sd=0)
    if has_equal_totals:
        counts = adata.X.toarray().astype(float)
        adata.X = np.random.default_rng(0).multinomial(500, counts / counts.sum(axis=1, keepdims=True))
    rv.tl.find_programs(adata, "cell_type")
    assert find_best_program(adata, COMMON)[1] > 0.99


def test_finds_every_identity_without_labels():
    adata = simulate_programs([COMMON])
    rv.tl.find_programs(adata)
    matches = [find_best_program(adata, cells) for cells in [COMMON, *(np.arange(600) % 3 == n for n in range(3))]]
    assert len({name for name, _ in matches}) == adata.obsm[KEY].shape[1] == 4
    assert min(auroc for _, auroc in matches) > 0.98


def test_batches_are_no_programs_and_unsampled_cells_have_usage(monkeypatch):
    monkeypatch.setattr(program_runs, "_MAX_CELLS", 300)
    adata = simulate_programs([COMMON, IN_ONE_DONOR, IN_ONE_DONOR & (np.arange(600) % 3 == 0)])
    adata.obs.loc["cell7", "cell_type"] = np.nan
    adata.var["is_ranked"] = np.arange(240) >= 5
    rv.tl.find_programs(adata, "cell_type", batch_key="donor", mask_var="is_ranked")
    usage = adata.obsm[KEY]
    assert usage.index[usage["program_1"].isna()].tolist() == ["cell7"]
    assert usage.shape[1] == 1
    assert roc_auc_score(COMMON, usage["program_1"].fillna(0)) > 0.97
    assert get_genes(adata, "program_1") == list_program_genes(0) - {f"gene{gene}" for gene in range(5)}


def test_requested_number_puts_reliable_programs_first():
    adata = simulate_programs([COMMON])
    with pytest.warns(UserWarning, match="only the first 1 are reliable"):
        rv.tl.find_programs(adata, "cell_type", n_programs=3)
    assert adata.obsm[KEY].shape[1] == 3
    assert find_best_program(adata, COMMON)[0] == "program_1"


def test_paired_program_has_genes_and_peaks():
    rna, atac = simulate_programs([COMMON]), simulate_programs([COMMON], gene_count=300, fold=6, seed=1)
    atac.X = sparse.csr_matrix(np.random.default_rng(0).binomial(atac.X.toarray().astype(int), 0.15) > 0, dtype="f4")
    atac.var_names = [f"chr1:{1000 * peak}-{1000 * peak + 500}" for peak in range(300)]
    mdata = md.MuData({"rna": rna[:560].copy(), "atac": atac[:39:-1].copy()})
    rv.tl.find_programs(mdata, "cell_type")
    assert mdata.obsm[KEY].columns.tolist() == ["program_1"]
    assert roc_auc_score(COMMON, mdata.obsm[KEY].loc[rna.obs_names, "program_1"]) > 0.97
    assert get_genes(mdata, "program_1", modality="rna") == list_program_genes(0)
    assert len(get_genes(mdata, "program_1", modality="atac") ^ set(atac.var_names[:20])) <= 2
    assert "chr1" in rv.pl.programs(mdata, show=False).child_axes[0].get_yticklabels()[0].get_text()


def test_unpaired_modalities_have_their_own_programs():
    first, second = simulate_programs([COMMON]), simulate_programs([RARE], seed=1)
    second.obs_names, second.var_names = "other_" + second.obs_names, "other_" + second.var_names
    mdata = md.MuData({"first": first, "second": second})
    rv.tl.find_programs(mdata, "cell_type")
    np.testing.assert_array_equal(mdata.obsm[KEY].isna(), np.repeat([[False, True], [True, False]], 600, axis=0))
    assert get_table(mdata, modality="second").index.tolist() == ["program_2"]
    assert rv.pl.programs(mdata, show=False).images[0].get_array().shape == (2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_programs": 0}, "n_programs"),
        ({"n_programs": "all"}, "n_programs"),
        ({"groupby": "celltype"}, "celltype"),
        ({"groupby": "donor", "batch_key": "donor"}, "twice"),
        ({"accelerator": "abacus"}, "accelerator"),
        ({}, "at least 40 usable cells, and there are 30"),
    ],
)
def test_refuses_bad_input_without_writing(options, message):
    adata = simulate_programs(cell_count=30)
    with pytest.raises(ValueError, match=message):
        rv.tl.find_programs(adata, **options)
    assert not adata.uns
    assert not adata.obsm
