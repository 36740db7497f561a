"""Speed, as ratios measured in one run. Run nothing beside it. The first two data sets are a small and a large one."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import psutil
from common import load, logged, random_peaks, resampled, run_parts, seconds
from scipy import sparse

import resvae as rv

REPEAT_COUNT = 3


def time_ensemble(adata, groupby="cell_type", **options):
    return seconds(rv.tl.ensemble, adata, groupby, **options)


def compare_with_illico(names):
    """Time both estimators with 20 members and illico's Wilcoxon test, all warm, on two threads and log values."""
    import illico

    def build_many_cells(label_count):
        adata = logged(resampled(load(names[2 % len(names)]), 100_000))
        part_count = max(label_count // adata.obs["cell_type"].nunique(), 1)
        parts = np.random.default_rng(0).integers(part_count, size=adata.n_obs)
        adata.obs["cell_type"] = (adata.obs["cell_type"].astype(str) + parts.astype(str)).astype("category")
        return adata

    def build_screen():
        annotation, block = simulate_screen(2000)
        annotation.X = sparse.vstack([logged(ad.AnnData(block)).X] * (annotation.n_obs // block.shape[0]), format="csr")
        return annotation

    inputs = {
        names[0]: (lambda: logged(load(names[0])), {}),
        f"{names[1]}, with its donors": (lambda: logged(load(names[1])), {}),
        f"{names[1]}, cells": (lambda: logged(load(names[1])), {"sample_key": None}),
        "100,000 cells, 10 labels": (lambda: build_many_cells(10), {}),
        "100,000 cells, 200 labels": (lambda: build_many_cells(200), {}),
        "10,000 cells, 100,000 peaks, 20 labels": (lambda: logged(random_peaks(10_000, 100_000, 20)), {}),
        "300,000 cells, 2,000 labels against a control": (build_screen, {"reference": "0"}),
    }
    for name, (build, options) in inputs.items():
        adata = build()

        def measure(adata=adata, options=options):
            wilcoxon = {"is_log1p": True, "group_keys": "cell_type", "reference": options.get("reference")}
            return [
                seconds(illico.asymptotic_wilcoxon, adata, **wilcoxon, n_threads=2),
                time_ensemble(adata, n_jobs=2, config=rv.Config.linear(), **options),
                time_ensemble(adata, n_jobs=2, **options),
            ]

        # The small inputs come first, so everything is warm for the large ones.
        times = np.median([measure() for _ in range(REPEAT_COUNT if adata.X.nnz < 2e7 else 1)], axis=0)
        row = dict(
            zip(
                ["illico", "linear", "default", "linear ratio", "default ratio"],
                [*times, *times[1:] / times[0]],
                strict=True,
            )
        )
        print(name, np.round(list(row.values()), 2), file=sys.stderr, flush=True)
        yield name, row


def occupy_core():
    while True:
        pass


def time_beside_busy_core(names):
    """Beside one process that keeps a core busy."""
    adata = load(names[1 % len(names)])
    alone = np.median([time_ensemble(adata) for _ in range(2 * REPEAT_COUNT)])
    other = multiprocessing.get_context("spawn").Process(target=occupy_core, daemon=True)
    other.start()
    beside = np.median([time_ensemble(adata) for _ in range(3 * REPEAT_COUNT)])
    other.terminate()
    yield names[1 % len(names)], {"alone": alone, "beside": beside, "ratio": beside / alone}


def measure_peak_memory(call):
    """Return a call's result, and the process's memory in GB before it and at its peak."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample_memory():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    result = call()
    done.set()
    sampler.join()
    return result, sizes[0] / 1e9, max(sizes) / 1e9


def time_in_new_process(path, **options):
    """Return the seconds of the imports and of the first call, and the peak memory, on a file that stays on disk."""
    command = [sys.executable, __file__, "--first", str(path), json.dumps(options)]
    return json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def time_first_call(path, options):
    adata = ad.experimental.read_lazy(path) if path.suffix == ".zarr" else ad.read_h5ad(path, backed="r")
    imports = seconds(getattr, rv.tl, "ensemble")
    time, _, peak = measure_peak_memory(lambda: time_ensemble(adata, **options))
    print(json.dumps({"imports": imports, "seconds": time, "peak GB": peak}))


def time_startup(names):
    """Time the first call in a process that has imported scanpy, and the command as a whole process."""
    with tempfile.TemporaryDirectory() as directory:
        load(names[0]).write_h5ad(path := Path(directory, "cells.h5ad"))
        for repeat in range(REPEAT_COUNT):
            yield "first call", time_in_new_process(path)
            command = [
                sys.executable,
                "-m",
                "resvae",
                "run",
                path,
                "--groupby",
                "cell_type",
                "--out",
                f"{directory}/{repeat}",
            ]
            for estimator in ("vae", "linear"):
                arguments = [*command, "--estimator", estimator, "--overwrite"]
                yield (
                    f"resvae run, {estimator}",
                    {"seconds": seconds(subprocess.run, arguments, check=True, capture_output=True)},
                )


def time_on_disk(names):
    block = resampled(load(names[0]), 100_000)
    whole = ad.AnnData(obs=pd.concat([block.obs] * 10, ignore_index=True).rename(str), var=block.var)
    with tempfile.TemporaryDirectory() as directory:
        for path in (Path(directory, "cells.h5ad"), Path(directory, "cells.zarr")):
            write_repeated(whole, block.X, path)
            yield f"1,000,000 cells, {path.suffix}", time_in_new_process(path)


def simulate_screen(label_count):
    """Return guides and a control, with 150 cells each, and a block of counts with 1,000 of 8,000 genes in a cell."""
    rng, gene_count = np.random.default_rng(0), 8000
    rates = rng.lognormal(-2.6, 1.3, gene_count)
    blocks = [sparse.csr_matrix(rng.poisson(rates, (500, gene_count)), dtype=np.float32) for _ in range(15)]
    codes = np.maximum(rng.integers(-label_count // 20, label_count + 1, 150 * label_count), 0)
    obs = pd.DataFrame({"cell_type": pd.Categorical(codes.astype(str))}).rename(str)
    return ad.AnnData(obs=obs, var=pd.DataFrame(index=range(gene_count)).rename(str)), sparse.vstack(blocks)


def time_screens(_):
    for label_count in (500, 1000, 2000):
        with tempfile.TemporaryDirectory() as directory:
            write_repeated(*simulate_screen(label_count), path := Path(directory, "screen.h5ad"))
            yield f"{label_count} labels", time_in_new_process(path, reference="0")


def write_repeated(annotation, block, path):
    import h5py
    import zarr

    block = sparse.csr_matrix(block)
    block.indptr = block.indptr.astype(np.int64)
    if path.suffix == ".zarr":
        annotation.write_zarr(path)
        store = zarr.open_group(path, mode="a", use_consolidated=False)
    else:
        annotation.write_h5ad(path)
        store = h5py.File(path, "a")
    ad.io.write_elem(store, "X", block)
    for _ in range(annotation.n_obs // block.shape[0] - 1):
        ad.io.sparse_dataset(store["X"]).append(block)
    zarr.consolidate_metadata(path) if path.suffix == ".zarr" else store.close()


def time_tools(names):
    """Time what users do after a run. A plot's time includes drawing it."""
    inputs = {names[0]: load(names[0]), "100,000 peaks, 30 labels": random_peaks(3000, 100_000, 30)}
    figures = {}
    for name, adata in inputs.items():
        pair = adata.obs["cell_type"].value_counts().index[:2].tolist()
        query = adata.copy()

        def plot(draw, adata=adata):
            figure = np.ravel(draw(adata, show=False))[0].figure
            figure.canvas.draw()
            plt.close(figure)

        times = figures[name] = {"tl.ensemble": time_ensemble(adata)}
        times["tl.compare"] = seconds(rv.tl.compare, adata, *pair)
        times["tl.panel"] = seconds(rv.tl.panel, adata, 20)
        times["tl.predict"] = seconds(rv.tl.predict, query, adata)
        for tool in ("check_labels", "hierarchy", "consistency", "overlap", "score_cells"):
            times[f"tl.{tool}"] = seconds(getattr(rv.tl, tool), adata)
        for getter in ("features", "weights"):
            times[f"get.{getter}"] = seconds(getattr(rv.get, getter), adata)
        for draw in ("dotplot", "parallel_coords", "hierarchy"):
            times[f"pl.{draw}"] = min(seconds(plot, getattr(rv.pl, draw)) for _ in range(2))
        with tempfile.TemporaryDirectory() as directory:
            times["io.report"] = seconds(rv.io.report, adata, Path(directory, "report.html"))
            ad.AnnData(uns={"resvae": adata.uns["resvae"]}).write_h5ad(path := Path(directory, "result.h5ad"))
            times["tl.select"] = seconds(rv.tl.select, adata, fdr=0.01)
            times["stored result, MB"] = path.stat().st_size / 1e6
    yield from pd.DataFrame(figures).to_dict("index").items()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first"]:
        time_first_call(Path(sys.argv[2]), json.loads(sys.argv[3]))
    else:
        run_parts(
            __doc__,
            ["pbmc3k", "kang_full", "pbmc_facs_zheng"],
            [compare_with_illico, time_beside_busy_core, time_startup, time_on_disk, time_screens, time_tools],
        )
