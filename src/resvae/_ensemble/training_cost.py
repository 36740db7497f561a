"""The size of a member's training, known before any is done."""

from __future__ import annotations

from itertools import pairwise

from resvae._config import Config

_WEIGHT_COPIES, _MINIBATCH_COPIES = 5, 8  # gradients and the optimizer's state; activations


def count_parameters(config: Config, feature_count: int, label_count: int) -> int:
    """Count the weights of one member of an ensemble."""
    if config.is_log_linear_count_model:
        feature_count = min(feature_count, config.max_features)
    dim_count = label_count * config.dims_per_label + config.free_dim_count
    encoder = [feature_count, *config.encoder_widths, 2 * dim_count]
    decoder = [dim_count, *config.decoder_widths, feature_count]
    return sum(n_in * n_out for widths in (encoder, decoder) for n_in, n_out in pairwise(widths))


def estimate_training_bytes(config: Config, feature_count: int, label_count: int, batch_size: int) -> int:
    """Estimate the memory that one member trains in."""
    if config.is_log_linear_count_model:
        feature_count = min(feature_count, config.max_features)
    weight_count = count_parameters(config, feature_count, label_count)
    return 4 * (_WEIGHT_COPIES * weight_count + _MINIBATCH_COPIES * batch_size * feature_count)
