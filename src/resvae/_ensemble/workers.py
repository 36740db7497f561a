"""Training a task's members in threads, in joblib's workers, on GPUs or on a Dask cluster."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import as_completed
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import joblib
from joblib.externals.loky import ProcessPoolExecutor
from joblib.parallel import get_active_backend

from resvae._data.members import MemberResult
from resvae._threads import get_thread_count, map_in_threads
from resvae.model._devices import choose_devices
from resvae.model._training import configure_training

from .member_batches import MemberBatch, batch_members, estimate_work
from .memory import get_available_bytes
from .options import Options
from .training_task import TrainingInputs, TrainingTask

_MIN_WORK_FOR_PROCESSES = 1e10  # about half a minute of training, beside which a worker's imports are small
_MIN_WORK_FOR_GPU = 1e9  # below this, starting CUDA takes longer than the training that it saves
_WORKER_BYTES = 700e6  # a process that has imported torch and scvi-tools


def resolve_local_devices(options: Options, work: float = float("inf")) -> list[str]:
    """Return the devices that this process trains on. With a cluster, each worker chooses its own."""
    is_small = options.accelerator == "auto" and options.devices == "auto" and work < _MIN_WORK_FOR_GPU
    if is_small or hasattr(get_active_backend()[0], "client"):
        return ["cpu"]
    return choose_devices(options.accelerator, options.devices)


def train_task(task: TrainingTask, requested: Collection[int], options: Options) -> Iterator[list[MemberResult]]:
    """Yield the members with the requested indices, a batch at a time, as soon as they are trained."""
    backend, configured_jobs = get_active_backend()
    core_count = get_thread_count(configured_jobs if options.n_jobs is None else options.n_jobs)
    work = estimate_work(task, len(task.members))
    devices = resolve_local_devices(options, work)
    batches = batch_members(task, requested, devices)
    if not batches:
        return
    if hasattr(backend, "client"):
        yield from _train_on_cluster(backend.client, batches, options.accelerator)
    elif len(devices) > 1:
        yield from _train_on_gpus(batches, devices)
    elif devices == ["cpu"] and work > _MIN_WORK_FOR_PROCESSES:
        worker_count = _count_workers(batches, core_count, _WORKER_BYTES)
        calls = (joblib.delayed(batch.train_in_worker)("cpu", max(core_count // worker_count, 1)) for batch in batches)
        return_as = "generator_unordered" if backend.supports_return_generator else "list"
        yield from joblib.Parallel(worker_count, return_as=return_as, batch_size=1, mmap_mode="c")(calls)
    else:
        # With a core each, batches never wait for each other when another process takes one.
        thread_count = _count_workers(batches, core_count, 0) if devices == ["cpu"] else 1
        with configure_training(1):
            yield from map_in_threads(lambda batch: batch.train(devices[0]), batches, thread_count)


def _count_workers(batches: list[MemberBatch], core_count: int, overhead_bytes: float) -> int:
    memory_limit = int(get_available_bytes() // (max(batch.n_bytes for batch in batches) + overhead_bytes))
    return max(min(core_count, len(batches), memory_limit), 1)


def _train_on_gpus(batches: list[MemberBatch], devices: list[str]) -> Iterator[list[MemberResult]]:
    """Give each GPU a process of its own."""
    with ExitStack() as cleanup:
        workers = [ProcessPoolExecutor(1) for _ in devices]
        for worker in workers:
            cleanup.callback(worker.shutdown, kill_workers=True)
        futures = [
            workers[index % len(devices)].submit(batch.train_in_worker, devices[index % len(devices)], 1)
            for index, batch in enumerate(batches)
        ]
        yield from (future.result() for future in as_completed(futures))


def _train_on_cluster(client: Any, batches: list[MemberBatch], accelerator: str) -> Iterator[list[MemberResult]]:
    """Submit to Dask directly. joblib would scatter the inputs, and scattered data is lost with its worker."""
    import distributed

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        # As the output of a task, the inputs reach each worker once, and the scheduler can make them again.
        inputs = client.submit(_Opaque(batches[0].inputs).unwrap, pure=False)
    futures = [
        client.submit(_train_with_inputs, inputs, _Opaque(replace(batch, inputs=None)), accelerator, pure=False)  # type: ignore[arg-type]
        for batch in batches
    ]
    try:
        yield from (future.result() for future in distributed.as_completed(futures, loop=client.loop))
    finally:
        client.cancel([*futures, inputs])


class _Opaque:
    """Keeps Dask from traversing its content in search of tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def unwrap(self) -> Any:
        return self.content


def _train_with_inputs(inputs: TrainingInputs, batch: _Opaque, accelerator: str) -> list[MemberResult]:
    return replace(batch.unwrap(), inputs=inputs).train_in_worker(choose_devices(accelerator, "auto")[0], n_threads=1)
