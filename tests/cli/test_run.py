import os
import subprocess
import sys

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from helpers import sets, shared, small, truth

import resvae as rv
from resvae._cli import main


def read_sets(out):
    table = pd.read_csv(out / "features.tsv", sep="\t")
    return {name: set(rows["feature"]) for name, rows in table.groupby("group")}


def test_writes_everything_and_replaces_it_only_with_overwrite(resvae_run, adata, h5ad, out, capsys):
    before = h5ad.read_bytes()
    assert resvae_run(h5ad, "--groupby", "cell_type") == 0
    assert sorted(path.name for path in out.iterdir()) == ["annotated.h5ad", "features.tsv", "report.html", "sets.gmt"]
    assert read_sets(out) == sets(ad.read_h5ad(out / "annotated.h5ad"))
    assert len(read_sets(out)["type0"] & truth(adata)["type0"]) >= 8
    assert h5ad.read_bytes() == before
    capsys.readouterr()
    assert resvae_run(h5ad, "--groupby", "cell_type") == 1
    assert resvae_run(out / "annotated.h5ad", "--groupby", "cell_type", "--overwrite") == 1
    assert [line.count("--overwrite") for line in capsys.readouterr().err.splitlines()] == [1, 0]
    annotated = (out / "annotated.h5ad").rename(h5ad)
    assert resvae_run(annotated, "--groupby", "cell_type", "--overwrite", "--cutoff", "2") == 0
    assert {len(genes) for genes in read_sets(out).values()} == {2}
    assert read_sets(out) == sets(ad.read_h5ad(out / "annotated.h5ad"))


def test_a_failure_is_one_line_and_leaves_nothing(resvae_run, h5ad, out, tmp_path, capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("Stale\nhandle")

    (tmp_path / "broken.h5ad").write_text("not HDF5")
    assert resvae_run(h5ad, "--groupby", "celltype") == 1
    assert resvae_run(tmp_path / "broken.h5ad", "--groupby", "cell_type") == 1
    misspelt, broken = capsys.readouterr().err.splitlines()
    assert "Did you mean 'cell_type'" in misspelt
    assert "broken.h5ad cannot be read" in broken
    monkeypatch.setattr(rv.io, "report", fail)
    assert resvae_run(h5ad, "--groupby", "cell_type") == 1
    assert capsys.readouterr().err.splitlines()[-1] == "resvae: error: Stale handle"
    assert not out.exists()


@pytest.mark.parametrize("kind", ["zarr", "h5mu"])
def test_several_modalities(resvae_run, mdata, out, tmp_path, kind):
    getattr(mdata, f"write_{kind}")(tmp_path / f"in.{kind}")
    mdata["rna"].obs["cell_type"].rename("Cluster")[::-1].to_csv(tmp_path / "labels.csv")
    assert resvae_run(tmp_path / f"in.{kind}", "--labels", tmp_path / "labels.csv") == 0
    assert {"sets.rna.gmt", "sets.atac.bed"} <= {path.name for path in out.iterdir()}
    assert len((out / "background.atac.bed").read_text().splitlines()) == (mdata["atac"].X.sum(axis=0) > 0).sum()
    assert (out / "annotated.h5mu").read_bytes().startswith(b"MuData")
    found = sets(md.read_h5mu(out / "annotated.h5mu"), modality="rna")
    assert len(found["type0"] & truth(mdata["rna"])["type0"]) >= 8


def test_cell_rangers_two_formats_agree(resvae_run, out, tmp_path):
    directory, found = shared("data/tenx_v3/filtered_feature_bc_matrix"), []
    labels = pd.read_csv(directory / "barcodes.tsv.gz", names=["Barcode"])
    labels.assign(Cluster=labels.index % 3 + 1).to_csv(tmp_path / "clusters.csv", index=False)
    for source in (directory, directory.with_suffix(".h5")):
        assert resvae_run(source, "--labels", tmp_path / "clusters.csv", "--fdr=none", "--cutoff=5", "--overwrite") == 0
        found.append(read_sets(out))
        assert read_sets(out)[1] == sets(ad.read_h5ad(out / "annotated.h5ad"))["1"]
    assert found[0] == found[1]
    assert list(found[0]) == [1, 2, 3]


def test_memberships_from_a_file(resvae_run, adata, h5ad, out, tmp_path):
    fates = pd.get_dummies(adata.obs["cell_type"]).rename(columns={"type0": "CD4/CD8"}) * 0.85 + 0.05
    fates.to_csv(tmp_path / "fates.csv", sep=";", decimal=",")
    assert resvae_run(h5ad, "--labels", tmp_path / "fates.csv") == 0
    assert len(read_sets(out)["CD4/CD8"] & truth(adata)["type0"]) >= 8
    assert ad.read_h5ad(out / "annotated.h5ad").obsm["memberships"]["CD4_CD8"].max() == pytest.approx(0.9)


def test_a_slash_in_a_column_and_a_hash_in_a_label(resvae_run, adata, h5ad, out, tmp_path):
    labels = pd.DataFrame({"type/state": "#" + adata.obs["cell_type"].astype(str), "cell": adata.obs_names, "n": 1})
    labels.to_csv(tmp_path / "labels.csv.gz", index=False)
    assert resvae_run(h5ad, "--labels", tmp_path / "labels.csv.gz", "--groupby", "type/state") == 0
    assert len(read_sets(out)["#type0"] & truth(adata)["type0"]) >= 8
    assert ad.read_h5ad(out / "annotated.h5ad").obs["type_state"].tolist() == labels["type/state"].tolist()


def test_the_label_null_is_a_label(resvae_run, adata, h5ad, out, tmp_path):
    adata.obs["cell_type"].cat.rename_categories(["WT", "None", "Null"]).to_csv(tmp_path / "labels.csv")
    assert resvae_run(h5ad, "--labels", tmp_path / "labels.csv") == 0
    assert set(sets(ad.read_h5ad(out / "annotated.h5ad"))) == {"WT", "None", "Null"}


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("option", "message"), [("--annotation", "one of peaks"), ("--motifs", "--genome"), ("--genome", "--motifs")]
)
def test_options_for_peaks_are_checked_before_training(resvae_run, h5ad, capsys, option, message):
    assert resvae_run(h5ad, "--groupby", "cell_type", option, h5ad) == 1
    assert message in capsys.readouterr().err


def test_label_checks_flag_swapped_labels(resvae_run, adata, h5ad, out):
    swapped = adata.obs_names[adata.obs["cell_type"] == "type0"][:5]
    adata.obs.loc[swapped, "cell_type"] = "type1"
    adata.write_h5ad(h5ad)
    assert resvae_run(h5ad, "--groupby", "cell_type", "--check-labels", "--traceback") == 0
    table = pd.read_csv(out / "label_checks.tsv", sep="\t", index_col="barcode")
    assert (table.loc[swapped, "label_status"] == "mislabeled").sum() >= 3
    assert ad.read_h5ad(out / "annotated.h5ad").obs["label_status"].tolist() == table["label_status"].tolist()


def test_links_and_motifs(resvae_run, out, tmp_path):
    mdata = rv.datasets.multiome(coupling=0.7, folder=tmp_path)
    mdata.write_h5mu(tmp_path / "in.h5mu")
    mdata["rna"].var.assign(name=mdata["rna"].var_names, score=0)[
        ["chrom", "start", "end", "name", "score", "strand"]
    ].to_csv(tmp_path / "genes.bed", sep="\t", header=False, index=False)
    files = {"--annotation": "genes.bed", "--motifs": "transcription_factors.jaspar", "--genome": "genome.fa"}
    options = [f"{option}={tmp_path / name}" for option, name in files.items()]
    assert resvae_run(tmp_path / "in.h5mu", "--groupby", "cell_type", "--traceback", *options) == 0
    links, motifs, factors = (
        pd.read_csv(out / f"{name}.tsv", sep="\t") for name in ("links", "motifs", "transcription_factors")
    )
    assert len(links) >= 10
    assert (links["pval_adj"] <= 0.05).all()
    assert set(factors["motif"]) <= set(motifs["motif"])
    assert len(rv.get.table(md.read_h5mu(out / "annotated.h5mu"), "peak_links")) > len(links)


def test_programs(out, tmp_path):
    adata, rng = small(label_sizes=(250, 250), mean_count=2), np.random.default_rng(0)
    is_active, genes = rng.random(adata.n_obs) < 0.2, np.flatnonzero(adata.var["marker_of"].isna())[:25]
    adata.X = adata.X.toarray()
    adata.X[np.ix_(is_active, genes)] += rng.poisson(8, (is_active.sum(), len(genes)))
    adata.write_h5ad(tmp_path / "in.h5ad")
    options = ["--groupby=cell_type", "--n-programs=1", f"--out={out}", "--traceback"]
    assert main(["programs", str(tmp_path / "in.h5ad"), *options]) == 0
    assert len(read_sets(out)["program_1"] & set(adata.var_names[genes])) >= 20
    usage = pd.read_csv(out / "usage.tsv", sep="\t", index_col="barcode")["program_1"]
    assert np.corrcoef(usage, is_active)[0, 1] > 0.8
    assert list(ad.read_h5ad(out / "annotated.h5ad").obsm["resvae_programs"]) == ["program_1"]


def test_demo(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path / "demo.png")]) == 0
    assert "CD79A" in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("  B "))
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def run_with_import_log(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "resvae", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True).stderr


def test_libraries_are_imported_only_when_needed(h5ad, out, tmp_path):
    wrong_path = run_with_import_log(tmp_path / "none.h5ad", "--groupby", "cell_type", "--out", out)
    assert "none.h5ad does not exist" in wrong_path
    assert " numpy\n" not in wrong_path
    (tmp_path / "labels.csv").write_text("a,b\n")
    wrong_labels = run_with_import_log(h5ad, "--labels", tmp_path / "labels.csv", "--out", out)
    assert "No barcode" in wrong_labels
    assert " anndata\n" in wrong_labels
    assert not [name for name in ("scanpy", "muon", "torch") if f" {name}\n" in wrong_labels]


def test_a_linear_run_imports_no_torch_and_is_silent(h5ad, out):
    stderr = run_with_import_log(h5ad, "--groupby", "cell_type", "--out", out, "--estimator", "linear")
    assert (out / "report.html").exists()
    assert " torch\n" not in stderr
    assert [line for line in stderr.splitlines() if not line.startswith("import time:")] == []


def test_a_default_run_prints_one_line(h5ad, out):
    command = [sys.executable, "-m", "resvae", "run", h5ad, "--groupby", "cell_type", "--out", out, "--n-members=2"]
    environment = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (process.returncode, process.stderr, len(process.stdout.splitlines())) == (0, "", 1)
