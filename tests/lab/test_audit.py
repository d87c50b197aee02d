"""The audit passes as things are, and each check fails once its fault is planted."""

import dataclasses
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pixelcnn.config import Settings
from pixelcnn.lab.audit import arithmetic, behaviour, program, rounding, scaling
from pixelcnn.lab.audit.subject import Request, Subject
from pixelcnn.model import PixelCNN, convolution, precision, sampling
from pixelcnn.model.network import Traits
from pixelcnn.model.unet import paper, prediction
from pixelcnn.training import step
from tests.support import TINY, released

RELEASED_CHECKS = json.loads((released("1.0") / "outputs.json").read_text())["audit"]["checks"]


@pytest.fixture
def subject(unbroken):
    return Subject.open(Request(Settings.of(TINY), str(unbroken)))


@pytest.mark.slow
def test_a_trained_model_passes_and_its_bits_are_accounted_for(unbroken, cli):
    checks = cli("audit", unbroken, "--json").json()["checks"]
    assert len(checks) == 16
    assert all(check["passed"] and check["applied"] for check in checks)
    assert {check["name"] for check in checks} > {check["name"] for check in RELEASED_CHECKS}
    assert checks[-1].keys() >= RELEASED_CHECKS[-1].keys()
    assert checks[-1]["rows"][0].keys() >= RELEASED_CHECKS[-1]["rows"][0].keys()
    rows = {(row["precision"], row["only"]): row for row in checks[-1]["rows"]}
    assert len(rows) == 4 + 5  # the arithmetics; the pixels, the stem, two resolutions and the head
    assert all(row["change"] != 0 for row in rows.values())
    assert np.ptp(rows["bf16x3", None]["interval"]) < np.ptp(rows["bf16", None]["interval"]) / 20


@pytest.mark.parametrize(("dtype", "passes"), [("float32", True), ("float64", False)])
def test_a_call_to_a_library_is_judged_by_its_numbers_types(dtype, passes):
    with jax.enable_x64(True):
        text = (
            jax.jit(jax.lax.linalg.cholesky).trace(np.eye(2, dtype=dtype)).lower(lowering_platforms=("cpu",)).as_text()
        )
    assert "xindex>" in text
    assert program.check_types(text).passed == passes


@pytest.mark.parametrize(("operands", "passes"), [("bfloat16", True), ("float32", False)])
def test_a_step_may_hold_bfloat16_only_if_a_product_reads_it(operands, passes):
    def square(x):
        x = x.astype("bfloat16").astype(operands)
        return x @ x

    text = jax.jit(square).lower(np.eye(2, dtype="float32")).as_text(debug_info=True)
    assert program.check_types(text).passed == passes


def test_a_failed_check_fails_the_command(cli, monkeypatch):
    monkeypatch.setattr("pixelcnn.lab.audit.audit", lambda _: [program.Check("types", False, "f64")])
    result = cli("audit", "--config=quick")
    result.assert_refused("1 of 1 checks failed: types")
    assert "FAIL" in result.out


@pytest.mark.slow
def test_an_unrounded_cotangent_is_found(plant):
    def backward(padding, how, operands, cotangent):
        return convolution._backward(padding, dataclasses.replace(how, name="fp32"), operands, cotangent)

    faulty = jax.custom_vjp(convolution._convolve.fun, nondiff_argnums=(2, 3))
    faulty.defvjp(convolution._forward, backward)
    plant(convolution, "_convolve", faulty)
    plant(arithmetic, "PRECISIONS", ("fp32", "bf16"))
    assert [check.passed for check in arithmetic.checks(jax.devices()[0])] == [True, False]


@pytest.mark.slow
def test_a_layer_that_misses_the_precision_is_found(subject, plant):
    real = precision.Policy.arithmetic
    plant(
        precision.Policy,
        "arithmetic",
        lambda self, group, in_block=False: real(
            dataclasses.replace(self, name="fp32") if group == "head" else self, group, in_block
        ),
    )
    rounded = dataclasses.replace(subject, network=subject.network.clone(precision="bf16"))
    assert [check.passed for check in program.checks(rounded)] == [False, True]


def test_a_stray_product_and_a_float64_are_found(subject, plant):
    def stray(x, levels):
        return ((jnp.asarray(x) / np.float64(127.5) - 1) @ jnp.eye(x.shape[-1])).astype("float32")

    plant(prediction, "scale", stray)
    assert [check.passed for check in program.checks(subject)] == [False, False]


@pytest.mark.slow
def test_a_step_that_does_not_repeat_is_found(subject, monkeypatch):
    assert not behaviour.repeatability(subject, elsewhere="other bits").passed
    [usual], real, steps = behaviour.step_digests(subject, 1), step.Controls.at, itertools.count()
    monkeypatch.setattr(step.Controls, "at", lambda settings, *_: real(settings, 1 + (next(steps) == 19), 1))
    assert not behaviour.repeatability(subject, usual).passed


@pytest.mark.slow
def test_a_score_that_depends_on_the_batch_is_found(subject, plant):
    plant(paper, "elu", lambda x: jax.nn.elu(x - 0.1 * x.mean(axis=0)))
    assert not behaviour.batch_independence(subject).passed


def test_a_missing_shift_is_found(subject, plant):
    plant(paper, "shift", lambda x, axis, real=paper.shift: x if axis == 2 else real(x, axis))
    assert not behaviour.causality(subject).passed


@pytest.mark.parametrize("blind_to", ["the upper right", "everything"])
def test_a_network_that_is_causal_by_being_blind_is_found(blind_to, subject, monkeypatch):
    def pixels_above(self, images, given):
        shifted = jnp.pad(images.astype("float32"), ((0, 0), (1, 0), (0, 0), (0, 0)))[:, :-1]
        return shifted * (blind_to != "everything")

    monkeypatch.setattr(PixelCNN, "run", pixels_above)
    if blind_to == "everything":
        monkeypatch.setattr(PixelCNN, "traits", Traits(unused=()))
    check = behaviour.causality(dataclasses.replace(subject, network=subject.network.clone(dropout_rate=0.123)))
    assert (check.passed, "later pixels moved the outputs by 0.0e+00" in check.detail) == (False, True)


def test_without_a_cached_sampler_their_agreement_is_said_not_to_apply(subject, cli, monkeypatch):
    monkeypatch.setattr(PixelCNN, "traits", Traits())
    monkeypatch.setattr("pixelcnn.lab.audit.audit", lambda _: [behaviour.samplers(subject)])
    assert cli("audit", "--config=quick").out.startswith("N/A   the samplers agree")
    assert not cli("audit", "--config=quick", "--json").json()["checks"][0]["applied"]


@pytest.mark.parametrize("fault", ["differs", "not finite"])
def test_a_gradient_that_changes_under_jit_or_on_white_is_found(fault, subject, monkeypatch):
    def loss_and_gradient(network, params, batch, *_):
        if fault == "differs":
            return jnp.float32(1), jnp.float32(1 if jax.config.jax_disable_jit else 1.01)
        return jnp.float32(1), 1 / jnp.float32(255 - batch.images.min())

    monkeypatch.setattr(step, "loss_and_gradient", loss_and_gradient)
    check = behaviour.compiled_against_op_by_op(subject)
    assert (check.passed, "not finite: white" in check.detail) == (False, fault == "not finite")


@pytest.mark.parametrize("fault", [None, "sums", "recompiles", "grows"])
@pytest.mark.two_cpus
def test_faults_of_several_devices_are_found(fault, monkeypatch):
    def loss_and_gradient(network, params, batch, *_):
        value = batch.images.mean()
        for _ in range(5000 * (jax.lax.axis_size("batch") - 1) if fault == "grows" else 0):
            value = -value
        return value, jax.tree.map(lambda x: x * value, params)

    monkeypatch.setattr(step, "loss_and_gradient", loss_and_gradient)
    monkeypatch.setattr(PixelCNN, "draw_params", lambda *_: {"direction": np.float32([1, 2, 3])})
    if fault == "sums":
        monkeypatch.setattr(step.lax, "pmean", jax.lax.psum)
    if fault == "recompiles":
        monkeypatch.setattr(scaling.devices, "AXIS", "other")
    check = scaling.check(Settings.of(TINY), jax.devices())
    assert check.passed == (fault is None), check.detail


@pytest.mark.slow
@pytest.mark.two_cpus
def test_a_network_with_several_layers_of_attention_is_checked_on_several_devices():
    check = scaling.check(Settings(network="lean", attention_layers=3, block_grid=True), jax.devices())
    assert check.passed, check.detail


def test_a_score_that_is_not_finite_is_found(subject, monkeypatch):
    monkeypatch.setattr(rounding.scoring, "batches", lambda *_: [np.full((11, 8, 8), np.nan)])
    assert not rounding.check(subject).passed


@pytest.mark.slow
def test_samplers_that_draw_different_images_are_found(subject, plant):
    def shifted(network, params, shape, labels, choose, real=sampling.decode_plain):
        return real(network, params, shape, labels, lambda outputs, *pixel: choose(outputs + 0.1, *pixel))

    plant(sampling, "decode_plain", shifted)
    assert not behaviour.samplers(subject).passed


@pytest.mark.slow
def test_a_cache_that_differs_from_its_network_is_found(subject, plant):
    plant(paper, "elu", lambda x: jax.nn.elu(x + 0.01 * jnp.arange(x.shape[2])[:, None]))
    assert not behaviour.samplers(subject).passed
