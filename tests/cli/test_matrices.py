import gzip
import io

import anndata as ad
import h5py
import mudata as md
import numpy as np
import pytest
import scipy.io
from helpers import sets, truth
from scipy import sparse

from resvae._cli.annotated import write_annotated
from resvae._cli.matrices import open_input

COUNTS = np.array([[1, 0, 2, 9], [0, 3, 0, 8], [4, 0, 5, 7]])
BARCODES = ["AAAC-1", "AAAG-1", "AACT-1"]
NAMES, KINDS = ["CD4", "nan", "CD4", "CD4"], ["Gene Expression"] * 3 + ["Antibody Capture"]
GENES = "E1\tCD4\nE2\tnan\nE3\tCD4\nE4\tNA\n"


def read_input(path):
    with open_input(path) as source:
        return source.data


def write_matrix_directory(directory, name, features, prefix="", suffix=""):
    scipy.io.mmwrite(matrix := io.BytesIO(), sparse.coo_array(COUNTS.T))
    files = {"matrix.mtx": matrix.getvalue(), "barcodes.tsv": "\n".join(BARCODES).encode(), name: features.encode()}
    for name, content in files.items():
        (directory / f"{prefix}{name}{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    return directory


@pytest.mark.parametrize(("prefix", "suffix"), [("", ""), ("", ".gz"), ("GSM1_", ".gz")])
@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("genes.tsv", GENES, ["CD4", "nan", "CD4-1", "NA"]),
        ("features.tsv", GENES.replace("\n", "\tGene Expression\n"), ["CD4", "nan", "CD4-1", "NA"]),
        ("features.tsv", "a\nb\nc\nd\n", list("abcd")),
        ("peaks.bed", "# id=a\n1\t0\t5\n1\t7\t9\n2\t0\t5\nX\t1\t2\n", ["1:0-5", "1:7-9", "2:0-5", "X:1-2"]),
    ],
)
def test_matrix_directories(tmp_path, name, features, expected, prefix, suffix):
    adata = read_input(write_matrix_directory(tmp_path, name, features, prefix, suffix))
    assert (list(adata.obs_names), list(adata.var_names)) == (BARCODES, expected)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)


def test_errors_name_the_faulty_file(tmp_path):
    with pytest.raises(ValueError, match=r"holds no matrix\.mtx"):
        read_input(tmp_path)
    with pytest.raises(ValueError, match=r"no a_features\.tsv or a_genes\.tsv or a_peaks\.bed"):
        read_input(write_matrix_directory(tmp_path, "names.txt", GENES, "a_"))
    with pytest.raises(ValueError, match=r"4 rows.*a_genes\.tsv has 5 lines"):
        read_input(write_matrix_directory(tmp_path, "genes.tsv", "id\tname\n" + GENES, "a_"))
    with pytest.raises(ValueError, match="matrices of 'a_', 'b_'"):
        read_input(write_matrix_directory(tmp_path, "genes.tsv", GENES, "b_"))


@pytest.mark.parametrize("kind", ["h5", "mtx"])
def test_an_antibody_keeps_its_name_beside_the_gene(tmp_path, kind):
    if kind == "mtx":
        path = write_matrix_directory(tmp_path, "features.tsv", "".join(map("E\t{}\t{}\n".format, NAMES, KINDS)))
    else:
        counts = sparse.csr_array(COUNTS)
        parts = {"data": counts.data, "indices": counts.indices, "indptr": counts.indptr, "shape": COUNTS.T.shape}
        text = {"barcodes": BARCODES, "features/id": NAMES, "features/name": NAMES, "features/feature_type": KINDS}
        with h5py.File(path := tmp_path / "in.h5", "w") as file:
            for name, values in (parts | {name: np.array(values, "S") for name, values in text.items()}).items():
                file[f"matrix/{name}"] = values
    with open_input(path) as source:
        write_annotated(source, tmp_path / "copy.h5mu")
    for mdata in (source.data, md.read_h5mu(tmp_path / "copy.h5mu")):
        names = {name: list(adata.var_names) for name, adata in mdata.mod.items()}
        assert names == {"rna": ["CD4", "nan", "CD4-1"], "prot": ["CD4"]}
        assert mdata["prot"].X.toarray().ravel().tolist() == [9, 8, 7]


@pytest.fixture
def full_h5ad(adata, tmp_path):
    """Counts in a layer and in raw, beside a dense X and a graph."""
    adata.raw, adata.layers["counts"] = adata.copy(), adata.X
    adata.X = np.zeros(adata.shape, np.float32)
    adata.obsp["graph"], adata.uns["note"] = sparse.eye(adata.n_obs, format="csr"), "mine"
    adata.obsm["fates"] = np.eye(3)[adata.obs["cell_type"].cat.codes]
    adata.write_h5ad(tmp_path / "in.h5ad", compression="gzip")
    (tmp_path / "in.h5ad").chmod(0o444)
    return tmp_path / "in.h5ad"


def test_the_matrices_of_an_h5ad_stay_on_disk(full_h5ad):
    with open_input(full_h5ad) as source:
        assert isinstance(source.data.X, h5py.Dataset)
        assert source.data.X.file.mode == "r"
        assert isinstance(source.data.layers["counts"], ad.abc.CSRDataset)
        assert isinstance(source.data.raw.X, ad.abc.CSRDataset)


@pytest.mark.parametrize(
    ("options", "label"), [("--layer counts --groupby cell_type", "type0"), ("--use-raw --memberships fates", "0")]
)
def test_the_copy_has_all_of_the_input(resvae_run, adata, full_h5ad, out, options, label):
    before = full_h5ad.read_bytes()
    assert resvae_run(full_h5ad, *options.split()) == 0
    assert full_h5ad.read_bytes() == before
    copy = ad.read_h5ad(out / "annotated.h5ad")
    assert len(sets(copy)[label] & truth(adata)["type0"]) >= 8
    assert (copy.uns["note"], copy.obsp["graph"].nnz) == ("mine", adata.n_obs)
    assert (copy.raw.X != adata.raw.X).nnz == (copy.layers["counts"] != adata.layers["counts"]).nnz == 0
    np.testing.assert_array_equal(copy.obsm["fates"], adata.obsm["fates"])


def test_a_seurat_export_with_index_columns(resvae_run, adata, full_h5ad, out):
    full_h5ad.chmod(0o644)
    with h5py.File(full_h5ad, "r+") as file:
        for table in (file["obs"], file["raw/var"]):
            table.copy("_index", "row")
            table.attrs["column-order"] = np.array([*table.attrs["column-order"], "_index"], object)
            table.attrs["_index"] = "row"
    assert resvae_run(full_h5ad, "--groupby", "cell_type", "--use-raw") == 0
    copy = ad.read_h5ad(out / "annotated.h5ad")
    assert copy.obs["index"].tolist() == adata.obs_names.tolist()
    assert len(sets(copy)["type0"] & truth(adata)["type0"]) >= 8
