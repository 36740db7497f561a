"""From jobs to results. Every tool that fits an ensemble does so through here."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from resvae._config import Config
from resvae._data.members import HISTORY_COLUMNS, Member, MemberResult
from resvae._data.pairing import PairedCells, pair_modalities
from resvae._inference.evaluation import TOO_FEW_REPLICATES
from resvae._inference.fit import DecodedProfiles, Fit, compute_pseudocount
from resvae._inference.linear_fit import LinearEstimator
from resvae._inference.settings import RunSettings
from resvae._messages import format_names, warn
from resvae._storage.result import Result
from resvae._threads import get_thread_count, limit_blas_threads

from .checkpoints import Checkpoints
from .job import Job
from .options import Options
from .training_task import TrainingTask

TrainedMembers = dict[int, tuple[TrainingTask, MemberResult]]


def run_job(job: Job, settings: dict[str, Any]) -> Result:
    """Fit the members and evaluate the job's contrasts. `settings` locate the labels in the user's object."""
    return _run_paired_jobs([job], PairedCells.from_modality(job.data), settings)[0]


def run_jobs(
    jobs: Mapping[str | None, Job], cell_names: Mapping[str | None, pd.Index], settings: dict[str, Any]
) -> dict[str | None, Result]:
    """Do the same for several modalities. Those that share cells, labels and a count model are trained jointly."""
    candidates = defaultdict(list)
    for name, job in jobs.items():
        configs = tuple(member.config for member in job.options.members)
        is_joinable = all(config.estimator == "vae" and config.is_log_linear_count_model for config in configs)
        candidates[configs if is_joinable and len(jobs) > 1 else name].append(name)
    results: dict[str | None, Result] = {}
    for names in candidates.values():
        for indices, paired in pair_modalities([jobs[name].data for name in names], [cell_names[n] for n in names]):
            group = [names[index] for index in indices]
            results.update(zip(group, _run_paired_jobs([jobs[name] for name in group], paired, settings), strict=True))
    return {name: results[name] for name in jobs}


def _run_paired_jobs(jobs: Sequence[Job], paired: PairedCells, settings: dict[str, Any]) -> list[Result]:
    options, estimators = jobs[0].options, [LinearEstimator(job.data) for job in jobs]
    by_settings: dict[Config, list[Member]] = defaultdict(list)
    for member in options.members:
        if member.config.estimator == "vae":
            by_settings[member.config.shared_settings].append(member)
    trained: TrainedMembers = {}
    with limit_blas_threads():
        for members in by_settings.values():
            trained |= _train_members(TrainingTask(jobs, estimators, paired, members), options)
        diverged = sorted(index for index, (_, result) in trained.items() if result.diverged)
        if len(diverged) == len(options.members):
            raise RuntimeError("Every member diverged. Lower the learning_rate of the Config.")
        if diverged:
            warn(f"The members {diverged} diverged and are left out of the consensus. A lower learning_rate may help.")
        members = [member for member in options.members if member.index not in diverged]
        fits = [_build_fit(estimator, index, members, trained, options) for index, estimator in enumerate(estimators)]
    histories = [trained[m.index][1].history if m.index in trained else np.empty((0, 4)) for m in members]
    trained.clear()  # frees the sample of cells before the contrasts are evaluated
    tables = _tabulate_members(members, histories), tabulate_histories(members, histories)
    return [
        _evaluate_fit(job, fit, *tables, settings | {"diverged": diverged}) for job, fit in zip(jobs, fits, strict=True)
    ]


def _train_members(task: TrainingTask, options: Options) -> TrainedMembers:
    """Return the task's members, training those that have no checkpoint."""
    from .workers import train_task  # imports torch, which the linear estimator does without

    checkpoints = None if options.checkpoint_dir is None else Checkpoints(Path(options.checkpoint_dir), task)
    results = [saved for member in task.members if checkpoints and (saved := checkpoints.load(member.index))]
    missing = {member.index for member in task.members} - {result.index for result in results}
    # With `disable=None` there is no bar unless the output is a terminal.
    with tqdm(desc="Training", total=len(task.members), initial=len(results), delay=0.5, disable=None) as progress:
        for batch in train_task(task, missing, options):
            for result in batch if checkpoints else ():
                checkpoints.save(result)  # type: ignore[union-attr]
            results += batch
            progress.update(len(batch))
    return {int(result.index): (task, result) for result in results}


def _build_fit(
    estimator: LinearEstimator, modality: int, members: list[Member], trained: TrainedMembers, options: Options
) -> Fit:
    data, configs = estimator.data, [member.config for member in members]
    median_detected_count = data.counts.median_detected_count

    def compute_profiles(index: int) -> np.ndarray:
        member = members[index]
        if member.index not in trained:
            return estimator.fit_member(member, compute_pseudocount(member.config, median_detected_count))
        task, result = trained[member.index]
        return task.compute_profiles(modality, member, result)

    baseline, free_encoder = None, None
    if regressions := [member for member in members if member.config.is_log_linear_count_model]:
        exclusion = None
        if regressions[0].index in trained:
            task = trained[regressions[0].index][0]
            results = [
                result for _, (owner, result) in sorted(trained.items()) if owner is task and not result.diverged
            ]
            exclusion, free_encoder = (
                task.build_mean_exclusion(modality, results),
                task.build_free_encoder(modality, results),
            )
        baseline = estimator.fit_all_cells(compute_pseudocount(regressions[0].config, median_detected_count), exclusion)
    profiles = DecodedProfiles.from_members(
        compute_profiles,
        len(members),
        baseline,
        near_baseline=len(regressions) == len(members),
        n_threads=get_thread_count(options.n_jobs),
    )
    return Fit(
        data.combinations, data.patterns, data.counts.sums, profiles, configs, median_detected_count, free_encoder
    )


def _evaluate_fit(job: Job, fit: Fit, members: pd.DataFrame, history: pd.DataFrame, settings: dict[str, Any]) -> Result:
    options = job.options
    run_settings: dict[str, Any] = {
        "n_members": int(options.n_members),
        "aggregation": options.aggregation,
        "rng": options.seed,
        "n_jobs": None if options.n_jobs is None else int(options.n_jobs),
        "version": version("resvae"),
    }
    features, detected = job.matrix.features, job.data.counts.detected
    result = Result.from_fit(
        features,
        detected,
        members,
        history,
        fit,
        job.specs,
        options.rule,
        RunSettings(**settings, **job.settings, **run_settings),
    )
    if len(untested := result.groups["group"][result.replicates.str.contains(TOO_FEW_REPLICATES, regex=False)]):
        sample_key = job.settings["sample_key"]
        warn(f"Too few levels of {sample_key!r} have {format_names(untested)}, so nothing is selected for them.")
    return replace(result, symbols=job.matrix.symbols)


def _tabulate_members(members: list[Member], histories: list[np.ndarray]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "member": [member.index for member in members],
            "seed": [member.seed for member in members],
            "n_epochs": list(map(len, histories)),
            "config": [json.dumps(asdict(member.config)) for member in members],
        }
    )


def tabulate_histories(members: list[Member], histories: list[np.ndarray]) -> pd.DataFrame:
    lengths = list(map(len, histories))
    table = pd.DataFrame(np.concatenate(histories), columns=list(HISTORY_COLUMNS))
    table.insert(0, "member", np.repeat([member.index for member in members], lengths))
    table.insert(1, "epoch", np.concatenate([np.arange(length) for length in lengths]))
    return table
