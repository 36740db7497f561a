import errno
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import resvae as rv
from resvae._cli.outputs import OutputDirectory

RESULTS = ["features.tsv", "report.html", "sets.gmt"]


def read_contents(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


def write_output(out, *names, overwrite=True):
    directory = OutputDirectory(out, [], overwrite)
    with directory.open(), directory.stage() as staging:
        for name in ("features.tsv", "report.html", *names):
            (staging / name).write_text("resvae's")


def test_overwrite_replaces_only_what_a_run_wrote(out):
    mine = dict.fromkeys(["sets.hallmark.gmt", "sets.bed", "annotated.h5ad"], b"mine")
    out.mkdir()
    for name, content in mine.items():
        (out / name).write_bytes(content)
    write_output(out, "sets.rna.gmt", "sets.atac.bed", "annotated.h5mu", overwrite=False)
    write_output(out, "sets.gmt")
    assert set(read_contents(out)) == {*RESULTS, *mine}
    assert read_contents(out).items() >= mine.items()


@pytest.mark.parametrize("name", [*RESULTS, "annotated.h5ad"])
def test_a_conflicting_file_stops_the_run_before_training(resvae_run, h5ad, out, capsys, no_training, name):
    out.mkdir()
    (out / name).write_text("mine")
    assert resvae_run(h5ad, "--groupby", "cell_type", "--overwrite") == 1
    assert f"{name} already exists" in capsys.readouterr().err
    assert read_contents(out) == {name: b"mine"}


def test_the_output_of_the_first_release_is_replaced(out):
    out.mkdir()
    for name in (*RESULTS, "sets.hallmark.gmt"):
        (out / name).write_text('<p class="quiet">resvae 0.1.0, scvi-tools 1.4.0</p>')
    write_output(out, "sets.gmt")
    assert {name for name, content in read_contents(out).items() if content.startswith(b"resvae's")} == set(RESULTS)
    assert (out / "sets.hallmark.gmt").exists()


def test_a_rerun_cleans_up_after_a_killed_run_only(out):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    killed = {f".partial-{ended.pid}-a": "annotated.h5ad", ".partial-x7k2": "features.tsv"}
    preserved = {f".partial-{os.getppid()}-a": "features.tsv", ".partial-thesis": "chapter1.tex"}
    for directory, name in (killed | preserved).items():
        (out / directory).mkdir(parents=True)
        (out / directory / name).touch()
    write_output(out)
    assert {path.name for path in out.glob(".*")} == set(preserved)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_terminated_run_leaves_nothing(resvae_run, h5ad, out, monkeypatch):
    monkeypatch.setattr(rv.io, "report", lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM))
    assert resvae_run(h5ad, "--groupby", "cell_type") == 130
    assert not out.exists()


def test_a_full_disk_leaves_the_directory_unchanged(resvae_run, h5ad, out, tmp_path, capsys, monkeypatch):
    def raise_no_space(source, target):
        Path(target).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("resvae._cli.exports.write_annotated", raise_no_space)
    assert resvae_run(h5ad, "--groupby", "cell_type", "--no-annotated") == 0
    before = read_contents(out)
    assert sorted(before) == RESULTS
    assert resvae_run(h5ad, "--groupby", "cell_type", "--overwrite") == 1
    assert read_contents(out) == before
    saved = read_contents(Path(re.search(r"are in (\S+)\. Choose another --out", capsys.readouterr().err)[1]))
    assert sorted(saved) == RESULTS
    assert saved["features.tsv"] == before["features.tsv"]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_hdf5_survives_a_disk_that_fills_up_at_any_point(mdata, h5ad, tmp_path):
    mdata.write_h5mu(tmp_path / "in.h5mu")
    mdata["rna"].write_zarr(tmp_path / "in.zarr")
    program = """
import errno, resource, sys, numpy, pathlib
from resvae._cli.annotated import write_annotated
from resvae._cli.matrices import open_input
copy, *paths = map(pathlib.Path, sys.argv[1:])
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
for path in paths:
    with open_input(path) as source:
        source.data.uns["resvae"] = {"weights": numpy.ones(50_000), "names": numpy.array(["gene"] * 9000, object)}
        write_annotated(source, copy)
        for limit in numpy.linspace(0, copy.stat().st_size - 1, 8).astype(int).tolist():
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
            try:
                write_annotated(source, copy)
            except OSError as error:
                print(errno.errorcode[error.errno])
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
"""
    paths = [tmp_path / "copy", h5ad, tmp_path / "in.h5mu", tmp_path / "in.zarr"]
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", program, *paths], capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", ["EFBIG"] * 24)


def test_a_copy_that_cannot_be_stored_keeps_the_other_files(resvae_run, h5ad, out, capsys, monkeypatch):
    def add_unstorable_object(data, *args, **kwargs):
        ensemble(data, *args, **kwargs)
        data.uns["model"] = object()

    ensemble = rv.tl.ensemble
    monkeypatch.setattr(rv.tl, "ensemble", add_unstorable_object)
    assert resvae_run(h5ad, "--groupby", "cell_type") == 0
    assert "warning: annotated.h5ad is left out" in capsys.readouterr().err
    assert sorted(read_contents(out)) == RESULTS
