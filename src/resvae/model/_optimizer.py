"""RAdam (Liu et al. 2020) with Lookahead (Zhang et al. 2019), on torch's fused Adam kernel.

torch's RAdam has no fused form. With it, a training step of `Config.paper()` on 13,000 genes takes 4.5 times as long
on a CPU core.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class LookaheadRAdam(torch.optim.Optimizer):
    """Follow :class:`torch.optim.RAdam`, and interpolate with slow weights every `lookahead_steps` steps.

    RAdam's first steps use momentum alone. Without `starts_with_momentum` they only estimate the moments.
    `member_factors` multiply the rate along the first axis of every parameter. A member whose factor is 0 is frozen.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        *,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float = 0.0,
        lookahead_steps: int,
        lookahead_rate: float,
        starts_with_momentum: bool = True,
    ) -> None:
        lookahead = {"lookahead_steps": lookahead_steps, "lookahead_rate": lookahead_rate}
        lookahead["starts_with_momentum"] = starts_with_momentum
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "step": 0, **lookahead}
        )
        self.member_factors: Sequence[float] = ()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        params = [param for param in group["params"] if param.grad is not None]
        for param in params:
            if not self.state[param]:
                self.state[param] = {"mean": torch.zeros_like(param), "square": torch.zeros_like(param)}
                self.state[param]["slow"] = param.clone()
        group["step"] += 1
        tensors = [params, [param.grad for param in params]]
        tensors += [[self.state[param][name] for param in params] for name in ("mean", "square", "slow")]
        if not self.member_factors:
            _update_weights(group, group["lr"], *tensors)
        start = 0
        for factor, members in groupby(self.member_factors):
            run = slice(start, start := start + len(list(members)))
            if factor:
                _update_weights(group, group["lr"] * factor, *([tensor[run] for tensor in part] for part in tensors))


def _update_weights(group: dict[str, Any], rate: float, *tensors: list[Tensor]) -> None:
    params, gradients, means, squares, slow_weights = tensors
    step, (momentum, second_moment) = group["step"], group["betas"]
    rectifier = _compute_rectifier(step, second_moment)
    adam(
        params,
        gradients,
        means,
        squares,
        [],
        list(torch.full((len(params),), step - 1.0, device=params[0].device).unbind()),
        fused=True,
        amsgrad=False,
        beta1=momentum,
        beta2=second_moment,
        lr=rate * rectifier,
        weight_decay=group["weight_decay"],
        # RAdam adds eps before it corrects the second moment's bias, and Adam after.
        eps=group["eps"] / (1 - second_moment**step) ** 0.5,
        maximize=False,
    )
    if not rectifier and group["starts_with_momentum"]:
        for param, mean in zip(params, means, strict=True):
            param.add_(mean, alpha=-rate / (1 - momentum**step))
    if step % group["lookahead_steps"] == 0:
        for param, slow in zip(params, slow_weights, strict=True):
            param.copy_(slow.lerp_(param, group["lookahead_rate"]))


def _compute_rectifier(step: int, second_moment: float) -> float:
    """Return RAdam's factor on the rate, or 0 for the first steps, which use momentum alone."""
    limit = 2 / (1 - second_moment) - 1
    length = limit - 2 * step * second_moment**step / (1 - second_moment**step)
    if length <= 5:
        return 0.0
    return ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)) ** 0.5
