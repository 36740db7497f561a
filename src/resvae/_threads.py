"""The one way in which the package uses threads, so that `n_jobs` governs them all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import joblib
from threadpoolctl import ThreadpoolController


def get_thread_count(n_jobs: int | None) -> int:
    """Return how many threads to use. `None` takes every core, unless `OMP_NUM_THREADS` asks for fewer."""
    n_cores = joblib.cpu_count()
    if n_jobs is None:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        return max(min(int(limit), n_cores), 1) if limit.isdecimal() else n_cores
    return max(n_cores + 1 + n_jobs, 1) if n_jobs < 0 else n_jobs


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Keep NumPy from starting threads of its own, which would wait for each other on a busy machine."""
    with _libraries().limit(limits=1):
        yield


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], n_threads: int
) -> Iterator[Output]:
    """Yield the results in order. An error or an interrupt cancels what has not started."""
    with limit_blas_threads():
        if n_threads == 1:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(n_threads) as threads:
            yield from threads.map(function, items)
