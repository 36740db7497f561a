import anndata as ad
import pandas as pd
import pytest
from helpers import run

from resvae._cli import main


def run_predict(*arguments):
    return main(["predict", *map(str, arguments)])


@pytest.fixture
def reference(fitted, tmp_path):
    fitted.write_h5ad(tmp_path / "reference.h5ad")
    return tmp_path / "reference.h5ad"


@pytest.mark.parametrize("names", [["B/T", "x, y", "=1+1"], ["+LPS", "-LPS", "mock"], ["None", "NA", "'@01"]])
def test_predicted_labels_round_trip(resvae_run, adata, h5ad, out, tmp_path, capsys, names):
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(names)
    adata.obs["predicted"] = "mine"
    adata.write_h5ad(h5ad)
    before, labels = h5ad.read_bytes(), tmp_path / "labels.csv"
    assert resvae_run(h5ad, "--groupby", "cell_type") == 0
    assert run_predict(h5ad, out, "--out", labels, "--probabilities") == 0
    assert "the labels of 210 cells" in capsys.readouterr().out
    table = pd.read_csv(labels, index_col="barcode", keep_default_na=False)
    assert list(table) == ["predicted", "predicted_confidence", *(f"p_{name}" for name in names)]
    assert not table["predicted"].str.match("[=+@-]").any()
    assert h5ad.read_bytes() == before
    assert resvae_run(h5ad, "--labels", labels, "--groupby", "predicted", "--overwrite") == 0
    actual = ad.read_h5ad(out / "annotated.h5ad").obs["predicted"]
    assert set(actual.dropna()) == set(names)
    assert (actual.astype(str) == adata.obs["cell_type"].astype(str)).mean() > 0.93


@pytest.mark.parametrize("options", [[], ["--modality", "atac"]])
def test_mudata_gives_one_table_with_cluster_labels(mdata, tmp_path, options):
    run(mdata).write_h5mu(path := tmp_path / "both.h5mu")
    assert run_predict(path, path, "--out", tmp_path / "labels.tsv.gz", "--groupby", "cell_type", *options) == 0
    table, expected = pd.read_csv(tmp_path / "labels.tsv.gz", sep="\t", index_col=0), mdata["atac"].obs["cell_type"]
    assert (table["predicted"] == expected.astype(str)).mean() > 0.93
    assert table["predicted_cluster"].tolist() == expected.tolist()


def test_output_is_replaced_only_with_overwrite(h5ad, reference, tmp_path):
    (labels := tmp_path / "labels.tsv").write_text("mine")
    assert run_predict(h5ad, reference, "--out", labels) == 1
    assert run_predict(h5ad, h5ad, "--out", labels, "--overwrite") == 1
    assert labels.read_text() == "mine"
    assert run_predict(h5ad, reference, "--out", labels, "--overwrite") == 0
    assert labels.read_text().startswith("barcode\tpredicted\t")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.h5ad missing.h5ad --out a.csv", "missing.h5ad does not exist"),
        ("in.h5ad . --out a.csv", "holds no annotated.h5ad"),
        ("in.h5ad in.h5ad --out a.csv", "no result under the key"),
        ("in.h5ad reference.h5ad --out in.h5ad --overwrite", "would change the input"),
        ("in.h5ad reference.h5ad --out labels", ".csv or .tsv"),
        ("in.h5ad reference.h5ad --out new/a.csv", "no directory new"),
        ("renamed.h5ad reference.h5ad --out a.csv", "letter case"),
    ],
)
def test_an_error_is_one_line(adata, h5ad, reference, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    adata.var_names = adata.var_names.str.upper()
    adata.write_h5ad("renamed.h5ad")
    assert run_predict(*arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "a.csv").exists()
