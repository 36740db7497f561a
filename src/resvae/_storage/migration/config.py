"""The fields of `Config` in releases 0.1 and 0.2."""

from __future__ import annotations

from typing import Any

_REMOVED_FIELDS = {"member_epochs"}
_MINIBATCH_FIELDS = ("decoder_widths", "free_dims", "l1_penalty", "l2_penalty", "batch_size")


def migrate_config(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Config` that correspond to the fields that an earlier release stored."""
    # Release 0.2 chose least squares implicitly, under these conditions.
    is_linear = (
        (fields["loss"], fields["schedule"], fields["dims_per_label"]) == ("auto", "linear", 1)
        and fields["pools_per_label"] is not None
        and fields["floor"] > 0
        and not any(fields[name] for name in _MINIBATCH_FIELDS)
    )
    kept = {name: value for name, value in fields.items() if name not in _REMOVED_FIELDS}
    if kept["loss"] == "auto":
        kept["loss"] = "nb" if is_linear else "multinomial"
    return {"estimator": "linear" if is_linear else "vae", "latent_scale": 1.0} | kept
