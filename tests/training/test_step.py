import collections
import functools

import jax
import numpy as np
import optax
import pytest

from pixelcnn.config import PRECISIONS, Settings
from pixelcnn.inference import devices
from pixelcnn.lab.audit import program
from pixelcnn.lab.audit.subject import relative_error
from pixelcnn.model.precision import Policy
from pixelcnn.storage import trees
from pixelcnn.storage.saved_model import build_network, parameter_shapes
from pixelcnn.training import divergence, initialization, optimizer, step
from pixelcnn.training.layout import Layout
from pixelcnn.training.state import TrainState
from tests.support import TINY, random_params, smooth_images

SETTINGS = Settings.of(TINY)
NETWORK = build_network(SETTINGS, 0)
IMAGES = smooth_images(8)


@functools.cache
def compiled(count):
    return step.build(NETWORK, SETTINGS, jax.devices()[:count] if count == 1 else None)


def take_step(state, number=1, images=IMAGES, settings=SETTINGS, grid=(2, 1, 4)):
    """`grid` is devices, micro-batches and images."""
    batch = step.Batch(images.reshape(*grid, 8, 8, 3), None, np.arange(8, dtype=np.int32).reshape(grid))
    controls = step.Controls.at(settings, number, 12).for_devices(grid[0])
    return devices.to_host(compiled(grid[0])(devices.replicate(state, jax.devices()[: grid[0]]), batch, controls))


def gradient_of(params, **how):
    """After one step from rest, Adam's first moment is a twentieth of the gradient."""
    state, _ = take_step(TrainState.initial(SETTINGS, params), **how)
    return jax.tree.map(lambda mu: np.float64(mu) / 0.05, optax.tree.get(state.optimizer, "mu"))


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)


def test_updates_match_adam_and_the_ema_written_out():
    state = TrainState.initial(SETTINGS, random_params(NETWORK))
    m, v, ema = 0, 0, flat(state.params)
    for t in range(1, 6):
        g, before = flat(gradient_of(state.params, number=t)), flat(state.params)
        state, report = take_step(state, t)
        m, v = 0.95 * m + 0.05 * g, 0.9995 * v + 0.0005 * g**2
        update = 0.01 * 0.999995 ** (t - 1) * (m / (1 - 0.95**t)) / (np.sqrt(v / (1 - 0.9995**t)) + 1e-8)
        np.testing.assert_allclose(flat(state.params), before - update, atol=2e-6)
        decay = (1 + t) / (10 + t)
        ema = decay * ema + (1 - decay) * flat(state.params)
        np.testing.assert_allclose(flat(state.ema), ema, atol=1e-6)
        assert report.means["grad_norm"] == pytest.approx(np.linalg.norm(g), rel=1e-4)


def test_the_default_rates_at_the_last_step():
    assert optimizer.learning_rate(Settings(), 280_800, 280_800) == pytest.approx(2.456e-4, abs=5e-8)
    assert optimizer.ema_rate(Settings(), 280_800) == pytest.approx(0.0005)
    assert Settings().total_steps(50_000) == 280_800


@pytest.mark.parametrize(("schedule", "quarter"), [("linear", 0.75), ("cosine", 0.853553)])
def test_schedules_warm_up_and_then_decay_to_nothing(schedule, quarter):
    settings = Settings.of({"schedule": schedule, "warmup_steps": 4, "learning_rate": 1})
    rates = [optimizer.learning_rate(settings, t, 104) for t in (1, 4, 5, 30, 55, 105)]
    assert rates == pytest.approx([0.25, 1, 1, quarter, 0.5, 0], abs=1e-6)


@pytest.mark.parametrize("name", ["adam", "nadam", "lion", "muon"])
def test_each_optimiser_steps_downhill_after_clipping(name):
    layer = {"direction": np.ones((2, 2, 3, 4), np.float32), "gain": np.ones(4, np.float32)}
    params = {"stem": layer, "left": layer}
    gradient = jax.tree.map(lambda x: np.random.default_rng(0).normal(0, 100, x.shape).astype(np.float32), params)
    transform = optimizer.build(Settings.of({"optimizer": name, "clip_norm": 1e-3, "beta1": 0.5, "beta2": 0.5}))
    update, state = jax.jit(transform.update)(gradient, transform.init(params), params)
    for direction, slope in zip(jax.tree.leaves(update), jax.tree.leaves(gradient), strict=True):
        assert np.vdot(direction, slope) < 0
    moments = [x for path, x in trees.flatten(state).items() if "/mu/" in path]
    assert np.linalg.norm(flat(moments)) == pytest.approx(0.5e-3, rel=1e-4)


def test_devices_and_microbatches_change_nothing_but_rounding():
    params = random_params(NETWORK)
    assert relative_error(gradient_of(params, grid=(1, 4, 2)), gradient_of(params)) < 1e-5


def test_dropout_follows_the_seed_the_step_and_the_place():
    params = random_params(NETWORK)
    usual = gradient_of(params)
    assert relative_error(gradient_of(params), usual) == 0
    for change in ({"number": 2}, {"settings": SETTINGS.replace(seed=1)}, {"images": IMAGES[::-1]}):
        assert relative_error(gradient_of(params, **change), usual) > 1e-2


def test_a_non_finite_step_changes_only_the_counts():
    good, _ = take_step(TrainState.initial(SETTINGS, random_params(NETWORK)))
    bad = jax.tree.map(np.copy, good)
    bad.params["left"]["decoder_0"]["conv1"]["gain"][:] = 3e38
    after, report = take_step(bad, 2)
    assert (report.skipped, report.skipped_in_a_row) == (1, 1)
    np.testing.assert_array_equal(flat(after.replace(skipped=0, skipped_in_a_row=0)), flat(bad))
    _, report = take_step(after.replace(params=good.params), 3)
    assert (report.skipped, report.skipped_in_a_row) == (1, 0)
    frozen, _ = take_step(good.replace(skipped_in_a_row=np.int32(SETTINGS.max_skipped_steps)), 3)
    np.testing.assert_array_equal(flat(frozen.params), flat(good.params))


@pytest.mark.parametrize(
    "images", [0 * IMAGES, IMAGES[:1], IMAGES[:1, :1, :1]], ids=["black", "one image", "one pixel"]
)
def test_a_degenerate_initialisation_batch_still_trains(images):
    drawn = initialization.draw(parameter_shapes(NETWORK, 3), "paper", 0)
    state, losses = TrainState.initial(SETTINGS, initialization.calibrate(NETWORK, drawn, images, None, 0)), []
    if images.size == 3:  # no variance anywhere but in the upsampling, so each gain is its layer's nominal one
        assert state.params["left"]["encoder_0"]["conv2"]["gain"] == pytest.approx(0.1)
        assert state.params["head"]["dense"]["gain"] == pytest.approx(1)
    for t in range(1, 13):
        state, report = take_step(state, t)
        losses.append(report.means["train_bpd"])
    assert state.skipped == 0
    assert np.isfinite(flat(state)).all()
    assert losses[-1] < losses[0]


def test_the_first_layer_to_go_wrong_is_named():
    params = random_params(NETWORK)
    params["left"]["half"]["decoder_1"]["skip"]["gain"][0] = np.inf
    batch = step.Batch(IMAGES.reshape(2, 1, 4, 8, 8, 3), None, np.arange(8, dtype=np.int32).reshape(2, 1, 4))
    assert divergence.first_fault(NETWORK, params, batch, 0, 11) == "the output of layer left/half/decoder_1/skip"


def lowered_for(platform, precision):
    """The step as it is handed to that platform's compiler."""
    network = build_network(SETTINGS, 0, Policy(precision, platform))
    batch = step.Batch(IMAGES.reshape(2, 2, 2, 8, 8, 3), None, np.zeros((2, 2, 2), np.int32))
    arguments = devices.replicate(TrainState.initial(SETTINGS, random_params(NETWORK))), batch
    traced = jax.jit(step.build(network, SETTINGS)).trace(*arguments, step.Controls.at(SETTINGS, 1, 1).for_devices(2))
    return traced.lower(lowering_platforms=(platform.replace("gpu", "cuda"),)).as_text(debug_info=True)


EXACT, NARROW = ("HIGHEST", "f32", "f32"), ("DEFAULT", "bf16", "f32")
ON_A_TPU = {
    "fp32": {EXACT},
    "bf16x3": {("HIGH", "f32", "f32")},
    "tf32": {EXACT},
    "bf16": {NARROW},
    "mixed": {EXACT, ("DEFAULT", "bf16", "bf16")},
    "default": {("DEFAULT", "f32", "f32")},
    "high": {("HIGH", "f32", "f32")},
}
ON_A_GPU = {"tf32": {("DEFAULT", "f32", "f32")}, "bf16x3": {NARROW}, "mixed": ON_A_TPU["mixed"]}


@pytest.mark.parametrize(
    ("platform", "precision"), [*(("tpu", p) for p in PRECISIONS), *(("gpu", p) for p in ON_A_GPU)]
)
def test_every_product_lowered_for_an_accelerator_carries_the_precision(platform, precision):
    text = lowered_for(platform, precision)
    products = program.products(text)
    modes = {(mode, dtype, one.result) for one in products for mode in one.precision for dtype in one.operands}
    assert modes == (ON_A_TPU if platform == "tpu" else ON_A_GPU)[precision]
    assert program.check_precision(text, Policy(precision, platform)).passed
    assert "callback" not in text  # nothing waits for the host
    if precision == "mixed":  # three stem layers with no input gradient, the head, and eight resampling layers
        assert sum(one.arithmetic == "fp32" for one in products) <= 3 * 2 + 3 + 8 * 3


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_mixed_keeps_the_blocks_activations_in_bfloat16(platform):
    def kept(blocks):
        """The types of the image-shaped arrays that wait for the backward pass."""
        network = build_network(SETTINGS.replace(n_resnet=blocks), 0, Policy("mixed", platform))
        forward = functools.partial(network.apply, images=IMAGES)
        _, backward = jax.eval_shape(lambda p: jax.vjp(forward, {"params": p}), parameter_shapes(network, 3))
        return collections.Counter(
            x.dtype.name for x in jax.tree.leaves(backward) if x.shape[:1] == (8,) and x.ndim == 4
        )

    assert set(kept(2) - kept(1)) == {"bfloat16"}


@pytest.mark.parametrize(
    ("memory", "devices", "precision", "least"), [(12, 1, "fp32", 16), (60, 1, "mixed", 160), (16, 8, "fp32", 20)]
)
def test_batch_320_is_split_to_fit_a_gpu(memory, devices, precision, least):
    network = build_network(Settings(), 0, Policy(precision, "gpu"))
    layout = Layout.choose(Settings(), network, (32, 32, 3), 53_659_080, devices, memory * 2**30)
    assert layout.microbatches * layout.microbatch_size * devices == 320
    assert layout.microbatch_size >= least
    assert layout.bytes_per_device < memory * 2**30
