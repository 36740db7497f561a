"""Layers that hold the weights of several members side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MIN_BUFFERED_SIZE = 2_000_000  # weights; smaller gradients come from memory that the process already has
_MIN_UNITS_PER_LOOKUP = 24  # units for each active one; from here, looking rows up is faster than the dense product


class _BufferedGradientProduct(torch.autograd.Function):
    """`inputs @ weight`, whose backward pass writes the weight's gradient into the same buffer at every step.

    With a new gradient for each step, page faults make an epoch of `Config.paper()` take a third longer.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, buffer: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.buffer = buffer
        return torch.bmm(inputs, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor, None]:  # type: ignore[override]
        inputs, weight = ctx.saved_tensors
        input_gradient = torch.bmm(weight, upstream.mT).mT if ctx.needs_input_grad[0] else None
        # A gradient that is still being accumulated occupies the buffer.
        buffer = ctx.buffer.detach() if weight.grad is None else None
        return input_gradient, torch.bmm(inputs.mT, upstream, out=buffer), None


class StackedLinear(nn.Module):
    """One linear map for each member. Inputs are members by cells by units.

    A `transposed` layer stores outputs by inputs, which is faster for few outputs and lets them be looked up.
    """

    def __init__(self, n_members: int, n_in: int, n_out: int, *, bias: bool = True, transposed: bool = False) -> None:
        super().__init__()
        self.n_in, self.n_out, self.transposed = n_in, n_out, transposed
        self.weight = nn.Parameter(torch.zeros(n_members, *((n_out, n_in) if transposed else (n_in, n_out))))
        self.bias = nn.Parameter(torch.zeros(n_members, 1, n_out)) if bias else None
        self.gradient_buffer: Tensor | None = None

    @torch.no_grad()
    def randomize_weights(self, generators: Sequence[torch.Generator], *, he: bool) -> None:
        """Draw He or Glorot uniform weights, each member's from its own generator."""
        limit = (6 / (self.n_in if he else self.n_in + self.n_out)) ** 0.5
        for weight, generator in zip(self.weight, generators, strict=True):
            weight.uniform_(-limit, limit, generator=generator)

    @property
    def matrix(self) -> Tensor:
        """The weights as members by inputs by outputs."""
        return self.weight.mT if self.transposed else self.weight

    def set_gradient_buffer(self, *, enabled: bool) -> None:
        """Start or stop reusing the memory of a large gradient on the CPU. Only a trainer's steps may do so."""
        is_large = self.weight.is_cpu and not self.transposed and self.weight[0].numel() >= _MIN_BUFFERED_SIZE
        self.gradient_buffer = torch.empty_like(self.weight) if enabled and is_large else None

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the maps."""
        buffer = self.gradient_buffer
        if self.transposed:
            return self._add_bias(torch.bmm(self.weight, inputs.mT).mT)
        if buffer is not None and inputs.dtype == buffer.dtype and not torch.is_autocast_enabled("cpu"):
            return self._add_bias(_BufferedGradientProduct.apply(inputs, self.weight, buffer))
        return torch.bmm(inputs, self.weight) if self.bias is None else torch.baddbmm(self.bias, inputs, self.weight)

    def apply_to_sparse(self, values: Tensor, units: Tensor) -> Tensor:
        """Apply the maps to inputs that are zero except for `values` in `units`, in time linear in labels."""
        if self.n_in < _MIN_UNITS_PER_LOOKUP * units.shape[-1]:
            return self(values.new_zeros(*units.shape[:2], self.n_in).scatter_add(-1, units, values))
        return self._add_bias((self._look_up_rows(units) * values[..., None]).sum(-2))

    def compute_units(self, inputs: Tensor, units: Tensor) -> Tensor:
        """Return only each cell's output `units` of a transposed layer, in time linear in labels."""
        if self.n_out < _MIN_UNITS_PER_LOOKUP * units.shape[-1] or self.bias is None:
            return self(inputs).gather(-1, units)
        biases = self.bias[:, 0].gather(1, units.flatten(1)).view_as(units)
        return torch.linalg.vecdot(self._look_up_rows(units), inputs[..., None, :]) + biases

    def _look_up_rows(self, units: Tensor) -> Tensor:
        member_count, row_count = self.weight.shape[:2]
        offsets = row_count * torch.arange(member_count, device=units.device)
        return F.embedding(units + offsets[:, None, None], self.weight.flatten(0, 1))

    def _add_bias(self, outputs: Tensor) -> Tensor:
        return outputs if self.bias is None else outputs + self.bias
