"""One member as an scvi-tools model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import rich.pretty  # noqa: F401  (view_anndata_setup uses it, and scvi-tools does not import it)
import torch
from anndata import AnnData, read_h5ad
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.data.fields import LayerField
from scvi.model.base import BaseModelClass
from scvi.train import Trainer

from resvae._config import Config
from resvae._data.design import read_design
from resvae._data.matrix import choose_matrix
from resvae._data.members import Member
from resvae._data.modalities import Names, as_list
from resvae._docs import document_parameters

from ._cells import CellReader
from ._devices import Devices, choose_devices
from ._fields import FactorField, build_field_states, get_registered_design, get_registered_states
from ._getters import Getters
from ._initialization import initialize_module
from ._minibatches import DeviceDataset
from ._module import ResVAEModule
from ._stored import FORMAT_VERSION, DataSummary, migrate_model
from ._train_options import build_plan_options, build_trainer_options, extract_training_config
from ._training import build_module, compute_pseudocounts, configure_training, fit_module, summarize_latent
from ._training_data import TrainingData
from ._training_plan import ResVAETrainingPlan

_BATCH_SIZE = 128  # as in scvi-tools
_MAX_DEFAULT_HOLDOUT = 0.2  # as in the paper; an ensemble holds out more, for its confidence


class ResVAE(Getters):
    """One label-restricted VAE. :func:`resvae.tl.ensemble` trains many and needs none of this class.

    A saved model is a pickle: load only those that you would trust as code.

    Parameters
    ----------
    adata
        Registered by :meth:`setup_anndata`.
    config
        The default is the ensemble's. The encoder reads the informative features, and the decoder predicts all.
    rng
        The seed of the initial weights, the noise, the split and the order of cells.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.model.ResVAE.setup_anndata(adata, labels_key="cell_type")
    >>> model = rv.model.ResVAE(adata)
    >>> model.train()
    >>> model.get_label_to_feature().loc["Ery"].idxmax()
    'EKLF'
    """

    history_: dict[str, np.ndarray] | None  # by epoch, with NaN where a metric was not computed

    def __init__(self, adata: AnnData, config: Config | None = None, *, rng: int = 0) -> None:
        if not isinstance(config, Config | None):
            raise TypeError(f"config must be an rv.Config, not {config!r}.")
        config = config or Config()
        if config.estimator != "vae":
            raise ValueError(
                f"config has estimator={config.estimator!r}, which is no model. Pass it to rv.tl.ensemble."
            )
        super().__init__(adata)
        data = self._read_training_data(config)
        design, dataset, members = data.prepared.design, data.dataset, [Member(0, rng, config)]
        sizes = [design.cells @ factor.memberships.astype(float) for factor in design.factors]
        summary = DataSummary(
            data.labels,
            [counts.tolist() for counts in sizes[: len(design.get_factors("compared"))]],
            np.concatenate(sizes) / dataset.n_cells,
            data.prepared.counts.detected,
            data.prepared.counts.median_detected_count,
            dataset.input_features,
            dataset.library_of_feature,
        )
        self._attach_module(build_module(dataset, members), summary, rng)

    def _attach_module(self, module: ResVAEModule, summary: DataSummary, rng: int) -> None:
        """Finish a new or a loaded model."""
        states = {
            key: state["labels"] for key, state in get_registered_states(self.registry_).items() if state.get("labels")
        }
        kept = [
            pd.Index(labels).isin(summary.labels[name])
            for factors in states.values()
            for name, labels in factors.items()
        ]
        widths = {key: list(map(len, factors.values())) for key, factors in states.items()}
        module.reader = CellReader(summary.detected, widths, np.concatenate(kept))
        self.module, self.config, self._summary, self._rng = module, module.config, summary, rng
        self._model_summary_string = f"ResVAE model with {module.n_labels} labels and {self.config}"
        # scvi-tools saves the attributes that end in an underscore.
        self.typical_latent_ = np.full(module.masked_dim_count, self.config.latent_offset, np.float32)
        saved = {"format_version": FORMAT_VERSION, "config": asdict(self.config), "summary": asdict(summary)}
        self.init_params_ = {"kwargs": {}, "non_kwargs": {"rng": rng, "saved": saved}}

    @classmethod
    @document_parameters
    def setup_anndata(
        cls,
        adata: AnnData,
        labels_key: Names = None,
        *,
        memberships_key: str | None = None,
        batch_key: Names = None,
        layer: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Register the data. Cells that lack a label or a batch do not train, but can be encoded.

        Parameters
        ----------
        adata
            With counts, normalised counts or their log1p. The codes are written to `obsm`, under `_resvae_` names.
        labels_key
            An `obs` column of labels, or several.
        memberships_key
            An `obsm` key: cells by labels, soft or overlapping.
        batch_key
            An `obs` column of batches, or several. A column of floats is a covariate.
        {layer}
        """
        labels_key, batch_key = (
            as_list(key) if pd.api.types.is_list_like(key) else key for key in (labels_key, batch_key)
        )
        setup_arguments = cls._get_setup_method_args(**locals())
        if source := kwargs.get("source_registry"):
            states = get_registered_states(source)
        elif labels_key is None and memberships_key is None:
            raise ValueError("Give labels_key (obs columns of labels), memberships_key (an obsm key), or both.")
        else:
            design = read_design(
                adata, None, as_list(labels_key), memberships=memberships_key, batch_keys=as_list(batch_key)
            )
            states = build_field_states(adata, design)
        choose_matrix(adata, layer=layer, use_raw=False)
        counts = LayerField(REGISTRY_KEYS.X_KEY, layer, is_count_data=False, correct_data_format=False)
        manager = AnnDataManager([counts, *(FactorField(*field) for field in states.items())], setup_arguments)
        manager.register_fields(adata, **kwargs)
        cls.register_manager(manager)

    @classmethod
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: AnnData | bool | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
        backup_url: str | None = None,
    ) -> Self:
        """Open a model that this release or an earlier one saved.

        Parameters
        ----------
        dir_path, prefix, backup_url
            As in scvi-tools.
        adata
            Any cells with the model's features. `None` reads those that were saved with it, and `False` takes none.
        accelerator, device
            `"auto"`, `"cpu"` or `"gpu"`; and the index of a GPU.
        """
        (target,) = choose_devices(accelerator, [device] if isinstance(device, int) else device)
        path = Path(dir_path, f"{prefix or ''}model.pt")
        if backup_url is not None and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(backup_url, str(path))
        saved = torch.load(path, map_location="cpu", weights_only=False)
        if (model_name := saved["attr_dict"]["registry_"]["model_name"]) != cls.__name__:
            raise ValueError(f"dir_path={str(dir_path)!r} holds a model of class {model_name}.")
        attributes, weights = migrate_model(saved["attr_dict"], saved["model_state_dict"])
        arguments = attributes.pop("init_params_")["non_kwargs"]
        config, summary = Config(**arguments["saved"]["config"]), DataSummary(**arguments["saved"]["summary"])
        module = ResVAEModule(
            int(summary.detected.sum()),
            len(summary.typical_memberships),
            config,
            seeds=[Member(0, arguments["rng"], config).seed],
            input_features=summary.input_features,
            library_of_feature=summary.library_of_feature,
            typical_detected=summary.median_detected_count,
        )
        weights.pop("pyro_param_store", None)
        module.load_state_dict(weights)

        model = cls.__new__(cls)  # the constructor would read the cells anew
        BaseModelClass.__init__(model, registry=attributes["registry_"])
        model._attach_module(module, summary, arguments["rng"])
        for name, value in attributes.items():
            setattr(model, name, value)
        module.to(target).eval()
        if adata is None and (cells_path := path.with_name(f"{prefix or ''}adata.h5ad")).exists():
            adata = read_h5ad(cells_path)
        if isinstance(adata, AnnData):
            model._validate_anndata(adata)
        return model

    def _read_training_data(self, config: Config) -> TrainingData:
        matrix = self._open_matrix(self._validate_anndata())
        return TrainingData.read(matrix, get_registered_design(self.adata_manager), config)

    def train(
        self,
        max_epochs: int | None = None,
        *,
        accelerator: str = "auto",
        devices: Devices = "auto",
        train_size: float | None = None,
        validation_size: float | None = None,
        batch_size: int | None = None,
        early_stopping: bool | None = None,
        plan_kwargs: Mapping[str, Any] | None = None,
        **trainer_options: Any,
    ) -> None:
        """Train the model, or train it further.

        Validation runs every epoch if you size the split or pass something that may monitor it, such as a callback.

        Parameters
        ----------
        max_epochs, batch_size
            In place of the configuration's.
        accelerator, devices
            As in :func:`resvae.tl.ensemble`; one device is used.
        train_size, validation_size
            Fractions of each label's cells. By default the configuration's `holdout` validates, up to a fifth, and all
            others train. Any that are left are in `test_indices`.
        early_stopping
            Whether to stop when `early_stopping_monitor` stalls. `None` leaves that to the configuration's schedule.
        plan_kwargs
            Options of :class:`ResVAETrainingPlan`, such as `lr`, `weight_decay` and `n_epochs_kl_warmup`.
        trainer_options
            Arguments of scvi-tools' `Trainer`, such as `early_stopping_patience`, `check_val_every_n_epoch`,
            `precision` and `callbacks`; and fields of :class:`resvae.Config` that concern training, such as
            `steps_per_epoch`.
        """
        options = trainer_options | {
            "max_epochs": max_epochs,
            "batch_size": batch_size or self.config.batch_size or _BATCH_SIZE,
        }
        config = extract_training_config(self.config, options, early_stopping)
        plan_options, device = build_plan_options(plan_kwargs), choose_devices(accelerator, devices)[0]
        monitors = [train_size, validation_size, early_stopping, plan_options.get("reduce_lr_on_plateau")]
        monitors += [options.get(name) for name in ("check_val_every_n_epoch", "callbacks", "enable_checkpointing")]

        data, member = self._read_training_data(config), Member(0, self._rng, config)
        if data.labels != self._summary.labels or not np.array_equal(
            data.prepared.counts.detected, self._summary.detected
        ):
            raise ValueError("These cells have other labels or detected features than the model's. Build a new model.")
        if train_size is None:
            train_size = 1 - max(min(config.holdout, _MAX_DEFAULT_HOLDOUT), validation_size or 0)
        split = data.split_cells(train_size, validation_size, member.seed)
        is_training, is_validation = split[0][None], split[1][None]
        options = build_trainer_options(
            options | {"early_stopping": bool(early_stopping)}, validates=bool(is_validation.any())
        )

        self.module.config = config
        plan = ResVAETrainingPlan(self.module, **plan_options)
        on_device = DeviceDataset(data.dataset, torch.device(device))
        if self.history_ is None:
            initialize_module(
                self.module.cpu(), data.dataset, is_training, compute_pseudocounts(data.dataset, [member])
            )
        with configure_training(torch.get_num_threads()):
            diverged = fit_module(
                plan,
                on_device,
                [member],
                is_training,
                is_validation if any(monitors) or config.schedule == "plateau" else None,
                build_trainer=partial(_build_trainer, self),
                max_epochs=config.max_epochs,
                **options,
            )
        self.is_trained_ = not diverged[0]
        if diverged[0]:
            raise RuntimeError("Training diverged. Build a new model, and train it with a lower learning rate.")
        self.typical_latent_ = summarize_latent(self.module, on_device, is_training).typical_values[0].cpu().numpy()
        self.train_indices_, self.validation_indices_, self.test_indices_ = map(data.get_obs_indices, split)
        self.history_ = _append_history(self.history_ or {}, plan.metrics_by_epoch, len(plan.histories[0]))

    @property
    def history(self) -> dict[str, pd.DataFrame]:
        """Each metric by epoch, under scvi-tools' names. Further training adds epochs."""
        metrics = (self.history_ or {}).items()
        return {name: pd.DataFrame({name: values}).dropna().rename_axis("epoch") for name, values in metrics}


def _build_trainer(model: ResVAE, **options: Any) -> Trainer:
    trainer = Trainer(**options)
    trainer._model = model  # where scvi-tools' SaveCheckpoint looks for it
    return trainer


def _append_history(
    history: Mapping[str, Sequence[float] | np.ndarray], logged: Mapping[str, Mapping[int, float]], n_epochs: int
) -> dict[str, np.ndarray]:
    earlier = pd.DataFrame({name: pd.Series(values) for name, values in history.items()})
    table = pd.concat([earlier, pd.DataFrame(logged, index=range(n_epochs))])
    return {name: np.array(table[name], float) for name in table}
