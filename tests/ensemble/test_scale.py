import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import helpers
import joblib
import numpy as np
import pytest
import torch
from helpers import assert_same_result, sets, small, top
from scipy import sparse

import resvae as rv
from resvae._ensemble import member_batches
from resvae._ensemble.memory import get_available_bytes
from resvae._ensemble.options import Options
from resvae._ensemble.workers import resolve_local_devices
from resvae.model._devices import choose_devices

QUICK = rv.Config(max_epochs=1)


def run(data, **options):
    return helpers.run(data, **{"config": QUICK} | options)


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def trained_members(monkeypatch):
    """The indices of the members that train in this process."""
    indices, original = [], member_batches.train_members

    def record_members(dataset, members, *args):
        indices.extend(sorted({member.index for member in members}))
        return original(dataset, members, *args)

    monkeypatch.setattr(member_batches, "train_members", record_members)
    return indices


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_matrix.toarray])
@pytest.mark.parametrize("storage", ["backed", "lazy", "dask"])
def test_data_on_disk_gives_the_result_of_data_in_memory(adata, tmp_path, monkeypatch, form, storage):
    monkeypatch.setattr("resvae._data.blocks._VALUES_PER_BLOCK", 5000)
    fitted, adata.X = run(small()), form(adata.X)
    if storage == "backed":
        adata.write_h5ad(tmp_path / "a.h5ad")
        on_disk = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    else:
        adata.write_zarr(tmp_path / "a.zarr")
        on_disk = ad.experimental.read_lazy(tmp_path / "a.zarr")
    if storage == "dask":
        on_disk = ad.AnnData(on_disk.X.rechunk((37, -1)), adata.obs, adata.var)
    if storage == "backed":
        assert_same_result(run(on_disk), fitted)
    else:  # Dask adds the chunks' sums in another order
        assert sets(run(on_disk)) == sets(fitted)
        np.testing.assert_allclose(rv.get.weights(on_disk), rv.get.weights(fitted), atol=2e-3)


def test_workers_give_the_same_result(adata, monkeypatch):
    options = {"n_members": 12, "config": rv.Config(loss="multinomial", max_epochs=1)}
    monkeypatch.setattr("resvae._ensemble.workers._MIN_WORK_FOR_PROCESSES", 0)
    assert_same_result(run(adata, n_jobs=2, **options), run(small(), n_jobs=1, **options))


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_n_jobs_governs_every_thread_pool(adata, monkeypatch, n_jobs):
    sizes, original = [], ThreadPoolExecutor.__init__
    monkeypatch.setattr(
        ThreadPoolExecutor, "__init__", lambda pool, size: (sizes.append(size), original(pool, size))[1]
    )
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    run(adata, n_jobs=n_jobs)
    rv.tl.select(adata, cutoff=5)
    rv.tl.compare(adata, "type0", "type1")
    rv.pl.ranked_weights(adata, show=False)
    assert max(sizes) == n_jobs


def test_the_number_of_threads_hardly_matters(adata):
    ours, expected = top(run(adata, n_jobs=1), 50), top(run(small(), n_jobs=2), 50)
    assert min(len(set(ours[name]) & set(expected[name])) for name in expected) >= 48


@pytest.mark.usefixtures("one_thread")
def test_a_dask_cluster_loses_a_worker_and_no_member(adata, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_members": 60, "config": rv.Config(max_epochs=4)}
    cluster_options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(**cluster_options, local_directory=str(tmp_path)) as cluster,
        distributed.Client(cluster) as client,
    ):
        pids, killed = client.run(os.getpid), []

        def kill_a_busy_worker():
            for _ in range(3000):
                busy = [worker for worker, keys in client.processing().items() if any("train" in key for key in keys)]
                if busy and list((tmp_path / "members").glob("*.npz")):
                    os.kill(pids[busy[0]], signal.SIGKILL)
                    killed.append(busy[0])
                    return
                time.sleep(0.02)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        with joblib.parallel_config(backend="dask"):
            run(adata, checkpoint_dir=tmp_path / "members", **options)
        killer.join()
        arrivals = client.run(
            lambda dask_worker: [key for entry in dask_worker.transfer_incoming_log for key in entry["keys"]]
        )
    assert killed
    assert all(len(keys) <= 1 for keys in arrivals.values())
    assert_same_result(adata, run(small(), **options))


@pytest.mark.parametrize("n_genes", [301, 3001])
def test_more_members_train_only_the_new_ones(tmp_path, trained_members, n_genes):
    run(small(n_genes=n_genes), checkpoint_dir=tmp_path, n_members=3)
    grown = run(small(n_genes=n_genes), checkpoint_dir=tmp_path, n_members=7)
    assert trained_members == list(range(7))
    assert_same_result(grown, run(small(n_genes=n_genes), n_members=7))


def test_an_interrupted_run_resumes_to_the_same_result(adata, tmp_path, monkeypatch, trained_members):
    plan, original = rv.model.ResVAETrainingPlan, rv.model.ResVAETrainingPlan.training_step

    def interrupted(self, *args):
        if len(trained_members) > 10:
            raise KeyboardInterrupt
        return original(self, *args)

    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "training_step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(adata, checkpoint_dir=tmp_path, n_members=13, n_jobs=1)
    assert signal.getsignal(signal.SIGINT) is handler
    assert not adata.uns
    damaged = sorted(tmp_path.iterdir())[1]
    damaged.write_bytes(damaged.read_bytes()[:200])
    trained_members.clear()
    run(adata, checkpoint_dir=tmp_path, n_members=13, n_jobs=1)
    assert trained_members == [1, 10, 11, 12]
    assert_same_result(adata, run(small(), n_members=13))


@pytest.mark.parametrize("change", ["count", "label", "rng", "config"])
def test_changed_data_or_settings_never_reuse_members(adata, tmp_path, trained_members, change):
    run(adata, checkpoint_dir=tmp_path)
    adata.X.data[-1] += change == "count"
    if change == "label":
        adata.obs.iloc[-1, 0] = np.nan
    run(
        adata,
        checkpoint_dir=tmp_path,
        rng=int(change == "rng"),
        config=rv.Config(max_epochs=3) if change == "config" else QUICK,
    )
    assert trained_members == [0, 1, 2] * 2


def test_a_terminated_run_does_not_exit_as_a_success(adata, monkeypatch):
    monkeypatch.setattr(rv.model.ResVAETrainingPlan, "on_train_start", lambda self: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run(adata)


def test_no_model_outlives_a_call(adata):
    def count_modules():
        return sum(type(item) is rv.model.ResVAEModule for item in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = count_modules()
        run(adata)
        assert count_modules() == before
    finally:
        gc.enable()


@pytest.mark.usefixtures("no_training")
def test_requests_that_cannot_fit_are_refused(adata):
    with pytest.raises(MemoryError, match="GB"):
        run(adata, config=rv.Config(decoder_widths=(10**6, 10**6)))
    with pytest.raises(ValueError, match="limit is 5,000"):
        run(small(label_sizes=[3] * 5001, n_genes=20, n_markers=0))


@pytest.mark.parametrize(
    ("line", "directory", "names"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/step", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_memory_check_sees_the_cap_of_a_job(tmp_path, line, directory, names):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/\n{line}\n")
    for group, limit in [("job", 1000), ("job/step", "max")]:
        (path := tmp_path / "sys/fs/cgroup" / directory / group).mkdir(parents=True)
        for name, text in [(names[0], limit), (names[1], 700), ("memory.stat", f"anon 500\n{names[2]} 200")]:
            (path / name).write_text(f"{text}\n")
    assert get_available_bytes(tmp_path) == 500
    assert get_available_bytes(tmp_path / "elsewhere") > 10**6


def test_a_client_without_a_gpu_leaves_the_device_to_its_workers(monkeypatch):
    backend = type("Backend", (), {"client": None})()
    monkeypatch.setattr("resvae._ensemble.workers.get_active_backend", lambda: (backend, None))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_local_devices(Options(accelerator="gpu")) == ["cpu"]


def test_choosing_gpus(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_devices("auto", "auto") == ["cpu"]
    with pytest.raises(ValueError, match="no such GPU"):
        choose_devices("gpu", "auto")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert choose_devices("auto", "auto") == ["cuda:0"]
    assert choose_devices("gpu", 2) == ["cuda:0", "cuda:1"]
    assert choose_devices("gpu", [2]) == ["cuda:2"]
    with pytest.raises(ValueError, match="3 GPUs"):
        choose_devices("gpu", 4)


@pytest.mark.usefixtures("one_thread")
def test_several_devices_share_the_members(adata, monkeypatch):
    expected = run(small(), n_members=4)
    monkeypatch.setattr("resvae._ensemble.workers.choose_devices", lambda *args: ["cpu", "cpu"])
    np.testing.assert_allclose(rv.get.weights(run(adata, n_members=4)), rv.get.weights(expected), atol=1e-4)
