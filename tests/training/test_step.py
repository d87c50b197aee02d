import collections
import functools
import types

import jax
import numpy as np
import optax
import pytest

from pixelcnn.config import ARITHMETICS, PRECISIONS, Settings
from pixelcnn.data.batches import total_steps
from pixelcnn.errors import UserError
from pixelcnn.lab.audit import program
from pixelcnn.lab.audit.subject import relative_error
from pixelcnn.model import PixelCNN, build_network, cost
from pixelcnn.model.network import parameter_shapes
from pixelcnn.model.precision import Policy
from pixelcnn.parallel import devices
from pixelcnn.storage import trees
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training import divergence, optimizer, recipe, step
from pixelcnn.training.job import Job
from pixelcnn.training.layout import Layout
from pixelcnn.training.optimizer import Update
from pixelcnn.training.state import TrainState
from tests.support import TINY, change_json, random_params, smooth_images

SETTINGS = Settings.of(TINY)
NETWORK = build_network(SETTINGS, 0)
UPDATE = Update.of(SETTINGS, NETWORK)
IMAGES = smooth_images(8)


def take_step(state, number=1, images=IMAGES, settings=SETTINGS, microbatches=None, places=range(8)):
    """With the tiny run's own program. Given `microbatches`, on one device and in that many parts."""
    chosen = jax.devices()[:1] if microbatches else jax.devices()
    grid = len(chosen), microbatches or 1, -1
    batch = step.Batch(images.reshape(*grid, 8, 8, 3), None, np.int32(places).reshape(grid))
    batch = batch._replace(repeats=np.ones_like(batch.positions))
    program = step.build(UPDATE, chosen) if microbatches else step.compiled(UPDATE, batch.images.shape[1:])
    controls = step.Controls.at(settings, number, 12).for_devices(len(chosen))
    return devices.to_host(program(devices.replicate(state, chosen), batch, controls))


def gradient_of(params, **how):
    """After one step from rest, Adam's first moment is a twentieth of the gradient."""
    state, _ = take_step(TrainState.initial(UPDATE, params), **how)
    return jax.tree.map(lambda mu: np.float64(mu) / 0.05, optax.tree.get(state.optimizer, "mu"))


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)


def test_updates_match_adam_and_the_ema_written_out():
    state = TrainState.initial(UPDATE, random_params(NETWORK))
    m, v, ema = 0, 0, flat(state.params)
    for t in range(1, 6):
        g, before = flat(gradient_of(NETWORK.from_step_layout(state.params), number=t)), flat(state.params)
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
    assert total_steps(Settings(), 50_000) == 280_800


@pytest.mark.parametrize(("schedule", "quarter"), [("linear", 0.75), ("cosine", 0.853553)])
def test_schedules_warm_up_and_then_decay_to_nothing(schedule, quarter):
    settings = Settings.of({"schedule": schedule, "warmup_steps": 4, "learning_rate": 1})
    rates = [optimizer.learning_rate(settings, t, 104) for t in (1, 4, 5, 30, 55, 105)]
    assert rates == pytest.approx([0.25, 1, 1, quarter, 0.5, 0], abs=1e-6)


@pytest.mark.parametrize("name", ["adam", "nadam", "lion", "muon", "muon_all"])
def test_each_optimiser_steps_downhill_after_clipping(name):
    layer = {"direction": np.ones((2, 2, 3, 4), np.float32), "gain": np.ones(4, np.float32)}
    params = {"stem": layer, "left": layer}
    gradient = jax.tree.map(lambda x: np.random.default_rng(0).normal(0, 100, x.shape).astype(np.float32), params)
    transform = Update.of(Settings(optimizer=name, clip_norm=1e-3, beta1=0.5, beta2=0.5), NETWORK).transformation()
    update, state = jax.jit(transform.update)(gradient, transform.init(params), params)
    for direction, slope in zip(jax.tree.leaves(update), jax.tree.leaves(gradient), strict=True):
        assert np.vdot(direction, slope) < 0
    moments = [x for path, x in trees.flatten(state).items() if "/mu/" in path]
    assert np.linalg.norm(flat(moments)) == pytest.approx(0.5e-3, rel=1e-4)


def test_weight_decay_shrinks_the_kernels_alone():
    params = {"head": {"direction": np.full((1, 1, 3, 4), 2, np.float32), "gain": np.ones(4, np.float32)}}
    transform = Update.of(Settings(weight_decay=0.25), NETWORK).transformation()
    update, _ = jax.jit(transform.update)(jax.tree.map(np.zeros_like, params), transform.init(params), params)
    assert (set(flat(update["head"]["direction"])), set(flat(update["head"]["gain"]))) == ({-0.5}, {0})


@pytest.mark.slow
def test_devices_and_microbatches_change_nothing_but_rounding():
    params = random_params(NETWORK)
    assert relative_error(gradient_of(params, microbatches=4), gradient_of(params)) < 1e-5


def test_dropout_follows_the_seed_the_step_and_the_place():
    params = random_params(NETWORK)
    usual = gradient_of(params)
    backwards = range(7, -1, -1)  # every image is then on another device, or elsewhere in its micro-batch
    assert relative_error(gradient_of(params, images=IMAGES[::-1], places=backwards), usual) < 1e-5
    for change in ({"number": 2}, {"settings": SETTINGS.replace(seed=1)}, {"places": backwards}):
        assert relative_error(gradient_of(params, **change), usual) > 1e-2


def test_a_non_finite_step_changes_only_the_counts():
    good, _ = take_step(TrainState.initial(UPDATE, random_params(NETWORK)))
    bad = jax.tree.map(np.copy, good)
    bad.params["left"]["decoder"]["conv1"]["gain"][0] = 3e38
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
@pytest.mark.slow
def test_a_degenerate_initialisation_batch_still_trains(images):
    drawn, keys = NETWORK.draw_params(3, 0), step.dropout_keys(0, 0, np.arange(len(images)))
    state, losses = TrainState.initial(UPDATE, NETWORK.calibrate(drawn, images, None, keys)), []
    if images.size == 3:  # no variance anywhere but in the upsampling, so each gain is its layer's nominal one
        assert state.params["left"]["encoder"]["conv2"]["gain"] == pytest.approx(0.1)
        assert state.params["head"]["dense"]["gain"] == pytest.approx(1)
    for t in range(1, 13):
        state, report = take_step(state, t)
        losses.append(report.means["train_bpd"])
    assert state.skipped == 0
    assert np.isfinite(flat(state)).all()
    assert losses[-1] < losses[0]


def test_the_first_layer_to_go_wrong_is_named():
    params = random_params(NETWORK)
    params["left"]["decoder_1"]["skip"]["gain"][0] = np.inf
    batch = step.Batch(IMAGES.reshape(2, 1, 4, 8, 8, 3), None, np.arange(8, dtype=np.int32).reshape(2, 1, 4))
    assert divergence.first_fault(NETWORK, params, batch, 0, 11) == "the output of layer left/decoder_1/skip"


def lowered_for(platform, precision, settings=SETTINGS):
    """The step as it is handed to that platform's compiler."""
    network, count = build_network(settings, 0, Policy(precision, platform)), jax.device_count()
    batch = step.Batch(np.zeros((count, 2, 2, 8, 8, 3), np.uint8), None, np.zeros((count, 2, 2), np.int32))
    update = Update.of(settings, network)
    arguments = devices.replicate(TrainState.initial(update, random_params(network))), batch
    traced = jax.jit(step.build(update)).trace(*arguments, step.Controls.at(SETTINGS, 1, 1).for_devices(count))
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
@pytest.mark.slow
def test_every_product_lowered_for_an_accelerator_carries_the_precision(platform, precision):
    text = lowered_for(platform, precision)
    products = program.products(text)
    modes = {(mode, dtype, one.result) for one in products for mode in one.precision for dtype in one.operands}
    assert modes == (ON_A_TPU if platform == "tpu" else ON_A_GPU)[precision]
    assert program.check_precision(text, Policy(precision, platform)).passed
    assert "callback" not in text  # nothing waits for the host
    if precision == "mixed":  # three stem layers with no input gradient, the head, and four resampling layers
        assert sum(one.arithmetic == "fp32" for one in products) <= 3 * 2 + 3 + 4 * 3


@pytest.mark.parametrize("precision", ARITHMETICS)
@pytest.mark.slow
def test_every_precision_reaches_every_product_of_the_ablations(precision):
    settings = SETTINGS.replace(distribution="softmax", shortcuts=False, n_resolutions=1)
    assert program.check_precision(lowered_for("gpu", precision, settings), Policy(precision, "gpu")).passed


@pytest.mark.parametrize("precision", ARITHMETICS)
@pytest.mark.slow
def test_every_precision_reaches_every_product_of_the_relative_network(precision):
    settings = SETTINGS.replace(prediction="relative", n_resolutions=1, optimizer="muon_all", weight_decay=0.1)
    text, policy = lowered_for("gpu", precision, settings), Policy(precision, "gpu")
    assert program.check_precision(text, policy).passed
    assert program.check_types(text).passed


def kept_for_the_backward_pass(network, images):
    """The arrays that have the batch as their first axis."""
    kernels = jax.eval_shape(network.prepare_for_apply, network.to_step_layout(parameter_shapes(network, 3)))
    _, backward = jax.eval_shape(
        lambda p: jax.vjp(functools.partial(network.clone(is_prepared=True).apply, images=images), {"params": p}),
        kernels,
    )
    return [x for x in jax.tree.leaves(backward) if x.shape[:1] == images.shape[:1] and x.ndim == 4]


def test_mixed_keeps_the_blocks_activations_in_bfloat16_on_a_tpu():
    """On a GPU the compiler decides what is kept, so `test_compiled_for_gpu.py` looks at its program."""

    def kept(blocks):
        network = build_network(SETTINGS.replace(n_resnet=blocks), 0, Policy("mixed", "tpu"))
        return collections.Counter(x.dtype.name for x in kept_for_the_backward_pass(network, IMAGES))

    assert set(kept(2) - kept(1)) == {"bfloat16"}


@pytest.mark.parametrize("policy", [Policy("fp32", "gpu"), Policy("mixed", "tpu")])
def test_the_memory_estimate_covers_what_the_backward_pass_keeps_and_is_not_far_above(policy):
    network = build_network(Settings(n_feature=128), 0, policy)
    kept = kept_for_the_backward_pass(network, np.zeros((7, 32, 32, 3), np.uint8))
    each = sum(x.size * x.dtype.itemsize for x in kept) / 7
    assert each < network.memory((32, 32, 3)).training < 2.5 * each


def test_the_lean_networks_estimate_for_a_gpu_covers_what_it_keeps_and_is_not_far_above():
    network = build_network(Settings(network="lean", n_resnet=2, n_feature=96), 0, Policy("fp32", "gpu"))

    def kept(count):
        bits = functools.partial(network.pixel_bits, images=np.zeros((count, 32, 32, 3), np.uint8), labels=None)
        _, backward = jax.eval_shape(functools.partial(jax.vjp, bits), parameter_shapes(network, 3))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(backward))

    each = kept(2) - kept(1)
    assert each < network.memory((32, 32, 3)).training < 1.5 * each


def test_an_h100_is_first_offered_the_whole_batch_of_lean_gpu():
    settings = Settings.of(recipe.read_config("lean_gpu"))
    network = build_network(settings, 0, Policy(settings.precision, "gpu"))
    layout = Layout.by_compiler(settings, network, (32, 32, 3), 1, 60 * 2**30, lambda _: compiled_step_of(30 * 2**30))
    assert (layout.microbatches, layout.microbatch_size) == (1, settings.batch_size)


@pytest.mark.parametrize(
    ("gib", "devices", "limit", "expected"),
    [(12, 1, None, (10, 32)), (80, 1, None, (2, 160)), (16, 8, None, (1, 40)), (80, 2, 50, (4, 40))],
)
def test_batch_320_is_split_into_the_largest_equal_parts_that_fit(gib, devices, limit, expected, monkeypatch):
    """The default model's state takes 2 GiB, and a fifth of the memory is left free. Here an image takes 0.2 GiB."""
    monkeypatch.setattr(PixelCNN, "memory", lambda *_: cost.Memory(2**30 // 5, 0, 0))
    network = build_network(Settings(), 0, Policy("fp32", "gpu"))
    layout = Layout.choose(Settings(microbatch_size=limit), network, (32, 32, 3), devices, gib * 2**30)
    assert (layout.microbatches, layout.microbatch_size) == expected


def compiled_step_of(size):
    """The state is donated, so the outputs take no room of their own. No two of the other parts hold 70% of it."""
    shares = {"argument": 0.34, "output": 0.34, "alias": 0.34, "temp": 0.33, "generated_code": 0.33}
    memory = types.SimpleNamespace(**{f"{name}_size_in_bytes": share * size for name, share in shares.items()})
    return types.SimpleNamespace(memory_analysis=lambda: memory)


@pytest.mark.parametrize(
    ("gib_each", "refuses", "tried"),
    [(0.1, False, [320]), (0.4, False, [320, 80]), (0.4, True, [320, 160, 80]), (0.17, False, [320, 160])],
)
def test_on_an_accelerator_the_compilers_memory_figure_decides_the_microbatch(gib_each, refuses, tried, monkeypatch):
    """The device has 60 GiB, and the estimate says that 320 images need 64."""
    monkeypatch.setattr(PixelCNN, "memory", lambda *_: cost.Memory(2**30 // 5, 0, 0))
    network, sizes = NETWORK.clone(precision=Policy("mixed", "gpu")), []

    def compile_step(images):
        sizes.append(images[1])
        if (needed := images[1] * gib_each * 2**30) > 60 * 2**30 and refuses:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error")
        return compiled_step_of(needed)

    layout = Layout.by_compiler(Settings(), network, (32, 32, 3), 1, 60 * 2**30, compile_step)
    assert (sizes, layout.microbatches * layout.microbatch_size, layout.microbatch_size) == (tried, 320, tried[-1])
    assert layout.bytes_per_device == pytest.approx(tried[-1] * gib_each * 2**30)
    assert Layout.by_compiler(Settings(microbatch_size=320), network, (32, 32, 3), 1, 2**30, None).microbatches == 1
    with pytest.raises(UserError, match="n_feature"):
        Layout.by_compiler(Settings(), network, (32, 32, 3), 1, 60 * 2**30, lambda _: compiled_step_of(2**40))


def test_a_run_on_accelerators_keeps_the_microbatch_that_it_began_with(run_copy, monkeypatch):
    run = RunDirectory(run_copy)
    change_json(run_copy / "run.json", lambda record: record | {"microbatch_size": 2})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert Job.prepare(run.settings(), run).layout.microbatch_size == 2
    change_json(run_copy / "run.json", lambda record: record | {"devices": record["devices"] | {"count": 64}})
    assert Job.prepare(run.settings(), run).layout.microbatch_size == 8 // jax.device_count()
