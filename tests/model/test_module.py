import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scvi.module.base import BaseModuleClass
from torch.nn import functional as F

import resvae as rv
from resvae.model._cells import convert_roots_to_rates
from resvae.model._layers import StackedLinear


def build_minibatch(n_features, n_labels):
    generator = torch.Generator().manual_seed(1)
    counts = torch.poisson(torch.full((16, n_features), 0.1), generator)
    counts[:, 0] += 1
    return {"X": counts, "labels": torch.randint(n_labels, (16, 1), generator=generator)}


@pytest.mark.parametrize("is_stacked", [False, True])
def test_paper_loss_and_gradients_are_those_of_the_plain_formulas(is_stacked):
    module, batch = rv.model.ResVAEModule(1000, 4, rv.Config.paper(alpha=3, beta=2)), build_minibatch(1000, 4)
    assert isinstance(module, BaseModuleClass)
    state = module.get_generators(torch.device("cpu"))[0].get_state()
    loss = module(module.stack_minibatch(batch) if is_stacked else batch)[2].loss
    noise = torch.randn(16, 4, generator=torch.Generator().set_state(state))

    def apply_layers(layers, values):
        for index, layer in enumerate(layers):
            values = (F.mish(values) if index else values) @ layer.matrix[0]
            values = values if layer.bias is None else values + layer.bias[0]
        return values

    x, mask = batch["X"] / batch["X"].sum(1, keepdim=True), 0.9 * F.one_hot(batch["labels"][:, 0], 4)
    mean, log_var = apply_layers(module.encoder, x).chunk(2, dim=1)
    decoded = apply_layers(module.decoder, (mean + (0.5 * log_var).exp() * noise) * mask).softmax(1)
    kl = (0.5 * ((mean - 10) ** 2 + log_var.exp() - 1 - log_var) * mask).mean()
    expected = 3 * (decoded - x).square().sum(1).mean() + 2 * kl
    assert [layer.bias is None for layer in module.decoder] == [False, True, False]
    torch.testing.assert_close(loss, expected)
    parameters = list(module.parameters())
    for ours, theirs in zip(
        torch.autograd.grad(loss, parameters), torch.autograd.grad(expected, parameters), strict=True
    ):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def test_the_multinomial_loss_is_the_cross_entropy_of_floored_roots():
    module = rv.model.ResVAEModule(50, 3, rv.Config(loss="multinomial", floor=0.01), typical_detected=700).eval()
    batch = build_minibatch(50, 3)
    _, decoded, loss = module(batch)
    target = F.normalize(F.normalize(batch["X"].sqrt(), p=1) + 0.01, p=1)
    expected = F.cross_entropy(decoded["logits"], target, reduction="none")
    torch.testing.assert_close(loss.reconstruction_loss["reconstruction_loss"], expected)


@pytest.mark.parametrize("n_in", [5, 200])
def test_a_few_inputs_give_the_dense_product(n_in):
    generator, layer = torch.Generator().manual_seed(0), StackedLinear(2, n_in, 7)
    layer.randomize_weights([generator] * 2, he=False)
    values, units = torch.randn(2, 9, 3, generator=generator), torch.randint(n_in, (2, 9, 3), generator=generator)
    dense = (F.one_hot(units, n_in) * values[..., None]).sum(2)
    torch.testing.assert_close(layer.apply_to_sparse(values, units), dense @ layer.matrix + layer.bias)


def test_a_cell_uses_only_its_labels_dimensions_and_the_free_ones():
    module, batch = rv.model.ResVAEModule(30, 3, rv.Config(dims_per_label=2, free_dims=1)), build_minibatch(30, 3)
    switched_on = module(batch)[0]["z"] != 0
    assert torch.equal(switched_on[:, :6], batch["labels"] == torch.arange(6) // 2)
    assert switched_on[:, 6].all()


def test_a_member_does_not_depend_on_the_others():
    alone, stacked = (rv.model.ResVAEModule(30, 3, seeds=seeds) for seeds in ([5], [4, 5]))
    batch = build_minibatch(30, 3)
    torch.testing.assert_close(stacked(stacked.stack_minibatch(batch))[1]["logits"][1], alone(batch)[1]["logits"])
    with pytest.raises(ValueError, match="several members"):
        stacked(batch)


@pytest.mark.parametrize("config", [rv.Config(), rv.Config.paper(dropout=0.1, free_dims=1)], ids=["default", "paper"])
def test_every_tensor_follows_the_module_to_its_device(config):
    module = rv.model.ResVAEModule(30, 3, config).eval().to("meta")
    encoded, _, loss = module(build_minibatch(30, 3))
    assert encoded["z"].is_meta
    assert loss.loss.is_meta


@pytest.mark.parametrize(
    ("activation", "limit"), [("relu", (6 / 400) ** 0.5), ("mish", (6 / 700) ** 0.5), ("tanh", (6 / 700) ** 0.5)]
)
def test_initialiser_matches_the_activation(activation, limit):
    module = rv.model.ResVAEModule(400, 2, rv.Config(encoder_widths=(300,), activation=activation))
    assert module.encoder[0].weight.detach().abs().max() == pytest.approx(limit, rel=1e-3)


def test_penalties_add_the_decoders_norms():
    batch = build_minibatch(30, 3)
    plain, penalised = (
        rv.model.ResVAEModule(30, 3, rv.Config.paper(l1_penalty=p, l2_penalty=2 * p)) for p in (0, 0.01)
    )
    norms = sum(layer.weight.abs().sum() + 2 * layer.weight.square().sum() for layer in plain.decoder)
    torch.testing.assert_close(penalised(batch)[2].loss, plain(batch)[2].loss + 0.01 * norms)


def test_the_unmasked_loss_lowers_other_labels_dimensions_and_trains_only_the_encoder():
    module = rv.model.ResVAEModule(30, 2).eval()
    module.encoder[0].weight.data.zero_()
    module.encoder[0].bias.data[..., :2] = 6
    batch = module.stack_minibatch(build_minibatch(30, 2) | {"labels": torch.arange(16)[:, None] // 4 % 2})
    loss = module.compute_unmasked_loss(module(batch)[0], batch["label_index"], batch["label_weight"])
    # One cell in four follows a cell of the other label.
    assert loss.item() == pytest.approx(0.5 * (6 / 3) ** 2 / 4)
    loss.backward()
    assert module.encoder[0].weight.grad.any()
    assert all(weight.grad is None for weight in module.decoder.parameters())


def test_dropout_acts_only_in_training():
    module, batch = rv.model.ResVAEModule(30, 3, rv.Config(encoder_widths=(8,), dropout=0.5)), build_minibatch(30, 3)
    assert not torch.equal(module(batch)[0]["mean"], module(batch)[0]["mean"])
    assert torch.equal(module.eval()(batch)[0]["mean"], module(batch)[0]["mean"])


def test_a_buffered_gradient_is_the_plain_one_and_accumulates(monkeypatch):
    monkeypatch.setattr("resvae.model._layers._MIN_BUFFERED_SIZE", 0)
    layer, generator = StackedLinear(2, 40, 70), torch.Generator().manual_seed(0)
    layer.randomize_weights([generator] * 2, he=False)
    inputs = torch.randn(2, 5, 40, generator=generator, requires_grad=True)
    expected = torch.autograd.grad(layer(inputs).square().sum(), [inputs, layer.weight])
    layer.set_gradient_buffer(enabled=True)
    layer.gradient_buffer.fill_(torch.nan)
    for _ in range(2):
        layer(inputs).square().sum().backward()
    assert layer.weight.grad.data_ptr() == layer.gradient_buffer.data_ptr()
    torch.testing.assert_close([inputs.grad, layer.weight.grad], [2 * gradient for gradient in expected])


def test_mean_roots_of_poisson_counts_give_the_rates_back():
    rates = np.geomspace(0.05, 200, 30)
    mean_roots = np.sqrt(np.random.default_rng(0).poisson(rates, (20_000, 30))).mean(axis=0)
    np.testing.assert_allclose(convert_roots_to_rates(mean_roots), rates, rtol=0.07)


@given(st.integers(0, 1000))
def test_count_loss_and_gradient_are_those_of_torchs_negative_binomial(seed):
    generator = torch.Generator().manual_seed(seed)
    module = rv.model.ResVAEModule(12, 2, library_of_feature=np.arange(12) // 8)
    theta = module.inverse_dispersion.uniform_(0.2, 20, generator=generator)
    logits = (torch.randn(1, 5, 12, generator=generator) - 3).requires_grad_()
    sizes = torch.rand(1, 5, 2, generator=generator) * 200 + 1
    counts = torch.poisson(torch.full((1, 5, 12), 3.0), generator)
    means = logits.exp() * sizes[..., torch.arange(12) // 8]
    expected = -torch.distributions.NegativeBinomial(theta, logits=(means / theta).log()).log_prob(counts).sum(-1)
    actual = module.compute_reconstruction_loss(logits, counts, sizes) + module.compute_likelihood_constant(counts)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    gradients = [torch.autograd.grad(loss.sum(), logits)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_missing_modality_has_no_loss():
    module, logits = (
        rv.model.ResVAEModule(6, 2, library_of_feature=np.arange(6) // 3),
        torch.zeros(1, 1, 6).requires_grad_(),
    )
    counts, sizes = torch.tensor([[[1.0, 0, 4, 0, 0, 0]]]), torch.tensor([[[5.0, 0]]])
    module.compute_reconstruction_loss(logits, counts, sizes).backward()
    assert logits.grad[..., :3].all()
    assert logits.grad[..., 3:].abs().max() < 1e-9


def test_free_dimensions_do_not_change_the_gradient_of_the_labels():
    batch, gradients = build_minibatch(30, 3), []
    for free_dims in (0, 4):
        module = rv.model.ResVAEModule(30, 3, rv.Config(free_dims=free_dims))
        module._draw_noise = lambda sample, like: torch.zeros_like(like)
        module(batch)[2].loss.backward()
        gradients.append([layer.weight.grad for layer in (*module.encoder, *module.decoder)])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("n_out", [5, 200])
def test_chosen_outputs_are_those_of_the_dense_product(n_out):
    generator, layer = torch.Generator().manual_seed(0), StackedLinear(2, 7, n_out, transposed=True)
    layer.randomize_weights([generator] * 2, he=False)
    layer.bias.data.normal_(generator=generator)
    inputs, units = torch.randn(2, 9, 7, generator=generator), torch.randint(n_out, (2, 9, 3), generator=generator)
    torch.testing.assert_close(
        layer.compute_units(inputs, units), (inputs @ layer.matrix + layer.bias).gather(-1, units)
    )
