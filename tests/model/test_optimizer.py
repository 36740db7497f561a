import pytest
import torch

from resvae.model._optimizer import LookaheadRAdam


@pytest.mark.parametrize(("second_moment", "eps", "decay"), [(0.999, 1e-7, 0), (0.95, 1e-12, 0), (0.99, 0.1, 0.5)])
def test_follows_radam_and_plain_lookahead_step_for_step(second_moment, eps, decay):
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in [(7, 33), (5,)]]
    plain = [weight.detach().clone().requires_grad_() for weight in ours]
    slow = [weight.detach().clone() for weight in ours]
    options = {"lr": 0.01, "betas": (0.9, second_moment), "eps": eps, "weight_decay": decay}
    optimizer = LookaheadRAdam(ours, **options, lookahead_steps=6, lookahead_rate=0.5)
    reference = torch.optim.RAdam(plain, **options)
    for step in range(1, 41):
        for a, b in zip(ours, plain, strict=True):
            noise = torch.randn(a.shape, generator=generator, dtype=torch.float64)
            a.grad, b.grad = a.detach() + noise, b.detach() + noise
        optimizer.step()
        reference.step()
        for a, b, anchor in zip(ours, plain, slow, strict=True):
            if step % 6 == 0:
                anchor += 0.5 * (b.detach() - anchor)
                b.data.copy_(anchor)
            torch.testing.assert_close(a, b, rtol=1e-9, atol=1e-10)


def test_each_member_follows_its_own_rate():
    options = {"betas": (0.9, 0.99), "eps": 1e-8, "lookahead_steps": 6, "lookahead_rate": 0.5}
    factors, generator = [1, 1, 0.2, 0], torch.Generator().manual_seed(0)
    stacked = torch.randn(4, 9, generator=generator).requires_grad_()
    singles = [row.detach().clone().requires_grad_() for row in stacked]
    optimizers = [LookaheadRAdam([stacked], lr=0.1, **options)]
    optimizers += [
        LookaheadRAdam([row], lr=0.1 * factor, **options) for row, factor in zip(singles, factors, strict=True)
    ]
    optimizers[0].member_factors = factors
    for _ in range(20):
        stacked.grad = torch.randn(4, 9, generator=generator)
        for row, gradient in zip(singles, stacked.grad, strict=True):
            row.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(stacked, torch.stack(singles))
