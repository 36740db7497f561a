import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import run

import resvae as rv
from resvae._inference.evaluation import NO_REPLICATES, ContrastResults, FeatureStatistics
from resvae._inference.rank_aggregation import Consensus
from resvae._inference.selection import Selection
from resvae._inference.settings import RunSettings
from resvae._storage.result import Result
from resvae._storage.results import write_results


def _with_sets(features, sets, *, undetected=(), detection_rate=0.1):
    """Return an object whose stored sets are these, best first, so that answers can be worked by hand."""
    features, shape = pd.Index(features), (len(sets), len(features))
    selected, rank = np.zeros((2, *shape), bool), np.zeros((2, *shape), int)
    for row, chosen in enumerate(sets.values()):
        first = features.get_indexer(list(chosen))
        selected[0, row, first] = True
        rank[:, row, np.r_[first, np.flatnonzero(~selected[0, row])]] = np.arange(len(features)) + 1
    selected[1], weight = selected[0, ::-1], selected[0].astype(np.float32)
    adata = AnnData(
        obs=pd.DataFrame({"cell_type": pd.Categorical(list(sets))}, [f"{name}-1" for name in sets]),
        var=pd.DataFrame(index=features),
    )
    rows = {"factor": "cell_type", "group": list(sets), "n_cells": 10.0, "level": -1, "replicates": NO_REPLICATES}
    contrast_results = ContrastResults(
        pd.DataFrame(rows),
        np.array(list(sets), dtype=object),
        Consensus(weight, rank, np.zeros(rank.shape)),
        FeatureStatistics(weight, np.broadcast_to(detection_rate, shape), weight, -weight, -weight),
        Selection(selected, selected.astype(int), selected.sum(axis=2)[:, None], selected.sum(axis=2)),
    )
    settings = RunSettings(columns={"cell_type": "cell_type"})
    members = pd.DataFrame({"member": [0]})
    result = Result(
        features, ~features.isin(undetected), members, members, settings, weight[None], [], contrast_results, "by hand"
    )
    write_results(adata, "resvae", {None: result})
    return adata


@pytest.fixture(scope="session")
def with_sets():
    return _with_sets


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("multiome")


@pytest.fixture(scope="session")
def _paired(data_directory):
    return run(rv.datasets.multiome(n_genes=200, n_markers=10, folder=data_directory))


@pytest.fixture
def paired(_paired):
    """The simulated multiome after `run`. Its files are in `data_directory`."""
    return _paired.copy()


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write
