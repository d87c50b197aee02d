"""The lean network. What could hide a leak is checked on trained weights."""

import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pixelcnn
from pixelcnn.config import ARITHMETICS, Settings
from pixelcnn.data.split import Split
from pixelcnn.inference import sampling, scoring
from pixelcnn.lab.audit import arithmetic, behaviour, program
from pixelcnn.lab.audit.subject import Request, Subject, relative_error
from pixelcnn.model.lean import Lean, grid, head, layers
from pixelcnn.model.precision import Arithmetic, Policy
from pixelcnn.parallel import devices
from pixelcnn.training import step
from pixelcnn.training.optimizer import Update
from tests.conftest import run_here
from tests.support import (
    TINY,
    assert_same_run,
    log_of,
    moved_by_each_colour,
    random_params,
    smooth_images,
    succeed,
    total_probability,
)

SETTINGS = {name: x for name, x in TINY.items() if name not in ("n_resolutions", "init_batch_size")}
SETTINGS |= {"network": "lean", "n_resnet": 2, "n_feature": 8, "n_logistic_mix": 4, "dropout_rate": 0.1}
SETTINGS |= {"class_conditional": True, "optimizer": "muon_all", "weight_decay": 0.1, "learning_rate": 0.03}
FAR = {"coarse_levels": 2, "block_grid": True, "attention_layers": 1}
SETTINGS |= FAR  # which only add layers, so the checks cover the network without them
SMALL = Lean(n_resnet=2, n_feature=8, n_logistic_mix=4)


@pytest.fixture(scope="module")
def flags(tiny_data):
    return [f"--{name}={value}" for name, value in (SETTINGS | {"dataset": tiny_data}).items()]


@pytest.fixture(scope="module")
def run(once, flags):
    return once("lean", lambda path: run_here("train", *flags, f"--workdir={path}"))


@pytest.fixture(scope="module")
def model(run):
    return pixelcnn.load(run)


def params_of(network, channels=3):
    """Smaller than `random_params`, whose scales would overflow."""
    return jax.tree.map(lambda x: x / 3, random_params(network, channels))


@pytest.mark.parametrize(
    "setting", ["shortcuts=false", "prediction=relative", "distribution=softmax", "n_resolutions=1"]
)
def test_a_setting_that_it_has_no_use_for_is_refused_by_name(setting, cli, tmp_path):
    cli("train", "--network=lean", f"--{setting}", f"--workdir={tmp_path}").assert_refused(setting.partition("=")[0])


@pytest.mark.parametrize("name", FAR)
def test_the_u_net_refuses_the_lean_networks_settings(name, cli, tmp_path):
    cli("train", f"--{name}=1", f"--workdir={tmp_path}").assert_refused(f"no use for {name}")


def test_more_attention_than_fits_between_the_blocks_is_refused(cli, tmp_path):
    result = cli("train", "--config=lean", "--attention_layers=3", f"--workdir={tmp_path}")
    result.assert_refused("attention_layers is at most 2")


def test_a_sweep_refuses_such_a_setting_before_any_run(cli, tmp_path):
    cli("sweep", "--config=sprint", "--vary=network=unet,lean", f"--workdir={tmp_path}").assert_refused("no use for")
    assert not list(tmp_path.iterdir())


def test_a_running_mean_is_the_weighted_mean_of_the_pixels_so_far():
    images = smooth_images(2, (3, 5, 1))
    whole, weights = grid.Whole(images), 0.95 ** np.arange(5)[::-1]
    along, down = (whole.running_mean(whole.colours, one).reshape(2, 3, 5) for one in (grid.LEFT, grid.ABOVE))
    assert along[1, 2, 3] == pytest.approx(np.average(images[1, 2, :4, 0], weights=weights[1:]), rel=1e-5)
    assert down[1, 1, 4] == pytest.approx(np.average(images[1, :2, 4, 0], weights=weights[3:]), rel=1e-5)


def test_a_cell_reads_its_first_pixel_and_gives_each_of_its_pixels_a_part():
    images = smooth_images(2, (3, 5, 1))
    whole = grid.Whole(images)
    first = whole.first_in_cells(whole.colours)
    np.testing.assert_array_equal(first.reshape(2, 2, 3), images[:, ::2, ::2, 0])
    row, column = np.indices((3, 5))
    expected = images[:, row // 2 * 2, column // 2 * 2, 0] + 1000 * (2 * (row % 2) + column % 2)
    found = whole.from_cells(first + 1000 * np.arange(4)[:, None, None])
    np.testing.assert_array_equal(found.reshape(2, 3, 5), expected)


def three_products(name, outputs, inputs, pixels):
    """A function that gives them, and its arguments."""

    def products(kernel, x, dy):
        y, backward = jax.vjp(lambda *both: layers.product(*both, Arithmetic(name, "cpu")), kernel, x)
        return y, *backward(dy)

    shapes = (outputs, inputs), (inputs, pixels), (outputs, pixels)
    return jax.jit(products), [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("sizes", [(5, 7, 9), (96, 64, 128)])  # a CPU has other kernels for large products
@pytest.mark.parametrize("name", ARITHMETICS)
def test_a_layers_three_products_are_in_the_named_arithmetic(name, sizes):
    products, (kernel, x, dy) = three_products(name, *sizes)
    results = products(kernel, x, dy)
    bits = {"tf32": 10, "bf16": 7, "mixed": 7}.get(name, 23)
    kernel, x, rounded = (arithmetic.round_to(one, bits) for one in (kernel, x, dy))
    for found, exact in zip(results, (kernel @ x, rounded @ x.T, kernel.T @ rounded), strict=True):
        if name == "mixed":  # a float32 sum may lie on the other side of a tie
            assert np.mean(found == arithmetic.round_to(exact, 7)) > 0.999
        else:
            assert relative_error(found, exact) < (2e-5 if name == "bf16x3" else 1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's compiled program")
@pytest.mark.parametrize("name", ["bf16", "mixed"])
def test_a_cpu_widens_the_operands_of_all_three_products_or_of_none(name):
    """Which of the two it is depends on the processor. A transposed operand can make it widen only one product's."""
    products, arguments = three_products(name, 96, 64, 128)
    text = products.lower(*arguments).compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    operands = [types[one] for pair in re.findall(r" dot\((%\S+), (%\S+)\)", text) for one in pair]
    assert operands in (["bf16"] * 6, ["f32"] * 6)


def test_a_cast_by_bits_is_the_ordinary_cast():
    special = [np.nan, np.inf, -np.inf, 0.0, -0.0, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8]  # the last two are ties
    x = np.float32([*special, *np.random.default_rng(0).standard_normal(1000)])
    [found] = Arithmetic("bf16", "cpu").operand(jnp.asarray(x))
    np.testing.assert_array_equal(np.float32(found), np.float32(x.astype(jnp.bfloat16)))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((7, 8, 3), {"n_classes": 3}),
        pytest.param((11, 13, 3), {"coarse_levels": 2}, marks=pytest.mark.slow),
        pytest.param((18, 4, 1), {"coarse_levels": 3, "n_resnet": 1}, marks=pytest.mark.slow),
        pytest.param((7, 9, 3), FAR | {"n_classes": 3}, marks=pytest.mark.slow),
        pytest.param((35, 37, 1), {"attention_layers": 1, "n_resnet": 1}, marks=pytest.mark.slow),
        pytest.param((6, 2, 1), FAR | {"n_resnet": 1, "n_bits": 3}, marks=pytest.mark.slow),
        pytest.param((2, 13, 1), {"n_bits": 3}, marks=pytest.mark.slow),
        pytest.param((5, 1, 3), {"n_resnet": 1, "n_feature": 3, "n_logistic_mix": 1}, marks=pytest.mark.slow),
    ],
)
def test_the_wavefront_gives_the_whole_networks_outputs(shape, options):
    network = SMALL.clone(**options)
    images, labels = smooth_images(2, shape) >> 8 - network.n_bits, np.int32([2, 0]) if network.n_classes else None

    @jax.jit
    def both(params, images):
        def choose(outputs, row, column):
            return images[:, row, column], outputs.swapaxes(0, 1)

        return network.decode(params, images.shape, labels, choose), network.apply({"params": params}, images, labels)

    (chosen, outputs), whole = both(params_of(network, shape[2]), images)
    whole = whole[..., : network.output_distribution.width(shape[2])]
    np.testing.assert_array_equal(chosen, images)
    np.testing.assert_allclose(np.moveaxis(outputs, 2, 0), whole, atol=1e-3, rtol=0)  # the means are in levels


def test_draws_follow_the_mixtures_probabilities():
    mixture, outputs = head.ChainedMixture(2, levels=8), np.float32([0, 1, 0.3, 5.6, -1, 0.2])
    uniform = np.random.default_rng(0).uniform(size=(100_000, 2)).astype(np.float32)
    drawn = jax.jit(mixture.draw)(np.tile(outputs, (len(uniform), 1)), uniform, 1.0)
    edges = np.concatenate([[-np.inf], np.arange(7) + 0.5, [np.inf]])[:, None]
    expected = np.diff(1 / (1 + np.exp((outputs[2:4] - edges) / np.exp(outputs[4:]))), axis=0) @ [1, np.e] / (1 + np.e)
    found = np.exp(jax.jit(mixture.log_prob)(np.tile(outputs, (8, 1)), np.arange(8)[:, None]))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_allclose(np.bincount(drawn[:, 0]) / len(drawn), expected, atol=0.005)


@pytest.mark.slow
class TestTrained:
    def test_it_learns_and_an_export_repeats_its_score(self, run, cli, tmp_path):
        lines = log_of(run)
        assert lines[-2]["train_bpd"] < lines[0]["train_bpd"] - 0.1
        assert cli("export", run, tmp_path / "m.safetensors").status == 0
        assert cli("evaluate", tmp_path / "m.safetensors", "--json").json()["bpd"] == lines[-1]["test_bpd"]

    @pytest.mark.parametrize("shape", [(5, 7, 3), (4, 2, 3)])
    def test_no_colour_sees_itself_or_a_later_one_at_any_pixel(self, shape, model):
        moved = moved_by_each_colour(model.network, model.params, shape)
        assert not np.triu(moved).any()
        assert np.diagonal(moved, -1).all()

    @pytest.mark.parametrize("layer", ["block_grid", "attention"])
    def test_that_check_finds_a_layer_that_counts_a_pixel_too_soon(self, layer, model, plant):
        correlate, nearness = grid.Whole.correlate_above, grid.nearness
        if layer == "block_grid":
            plant(grid.Whole, "correlate_above", lambda *args: jax.numpy.roll(correlate(*args), -1, axis=-1))
        else:
            plant(grid, "nearness", lambda down, right: nearness(down, right - 1))
        assert np.triu(moved_by_each_colour(model.network, model.params, (4, 2, 3))).any()

    def test_grey_images_of_few_bits_leak_nothing_across_attentions_windows(self, tmp_path):
        np.save(tmp_path / "grey.npy", smooth_images(20, (3, grid.WINDOW + 2, 1)))
        settings = SETTINGS | {"class_conditional": False, "n_bits": 4, "n_resnet": 1, "coarse_levels": 0}
        flags = (f"--{name}={value}" for name, value in settings.items())
        run_here("train", *flags, f"--dataset={tmp_path}/grey.npy", f"--workdir={tmp_path}/run")
        grey = pixelcnn.load(tmp_path / "run")
        moved = moved_by_each_colour(grey.network, grey.params, (3, grid.WINDOW + 2, 1))
        assert not np.triu(moved).any()
        assert np.diagonal(moved, -1).all()
        assert total_probability(grey.network, grey.params, (3, 1, 1)) == pytest.approx(1, abs=1e-5)

    def test_each_evaluation_says_what_the_block_grid_has_found(self, run):
        found = [line for line in log_of(run) if "test_bpd" in line]
        assert [56 <= line["grid_width"] <= 166 and line["grid_alias"] in (True, False) for line in found] == [True] * 2

    def test_all_images_of_a_size_sum_to_one(self, model):
        assert total_probability(model.network.clone(n_bits=1), model.params, (2, 2, 3)) == pytest.approx(1, abs=1e-5)

    def test_all_colours_of_a_pixel_sum_to_one(self, model):
        network, context = model.network.clone(n_bits=5), smooth_images(1, (2, 3, 3))[0] >> 3
        assert total_probability(network, model.params, (1, 1, 3), context) == pytest.approx(1, abs=1e-5)

    def test_both_samplers_draw_and_complete_the_same_images(self, model):
        for draw in (lambda **how: model.sample(2, **how), lambda **how: model.complete(smooth_images(2), 3, **how)):
            np.testing.assert_array_equal(*(draw(labels=1, sampler=name) for name in ("cached", "plain")))

    def test_padding_changes_nothing_and_tiles_little(self, model):
        images = [smooth_images(1, shape)[0] for shape in ((5, 9, 3), (100, 90, 3))]
        split = Split.of_any_sizes(images, labels=np.int32([1, 1]))
        found = scoring.Scores.of(scoring.batches(model.network, devices.share(model.params), split, tile=64)).per_image
        whole = [-float(model.log_prob(image, 1)) / image.size / np.log(2) for image in images]
        assert found.tolist() == [pytest.approx(whole[0], abs=1e-5), pytest.approx(whole[1], abs=0.01)]

    def test_the_gradient_of_log_prob_matches_finite_differences(self, model):
        image = np.float32(smooth_images(1, (3, 3, 3)) + np.random.default_rng(0).uniform(0.2, 0.8, (1, 3, 3, 3)))
        gradient = jax.grad(lambda x: model.log_prob(x, 0).sum())(image).ravel()
        steps = 2**-5 * np.eye(27, dtype=np.float32).reshape(27, 3, 3, 3)
        above, below = (model.log_prob(image + sign * steps, 0) for sign in (1, -1))
        assert relative_error((above - below) * 2**4, gradient) < 0.01

    def test_it_resumes_bit_for_bit_and_one_device_changes_only_the_rounding(self, run, flags, cli, tmp_path):
        copy = shutil.copytree(run, tmp_path / "run")
        for number in (8, 12):
            shutil.rmtree(copy / f"checkpoints/{number}")
        assert cli("train", f"--resume={copy}").status == 0
        assert_same_run(copy, run)
        alone = "--num_steps=3", "--microbatch_size=2", "--eval_examples=1", f"--workdir={tmp_path}/alone"
        succeed("train", *flags, *alone, env={"JAX_NUM_CPU_DEVICES": "1"})
        assert log_of(tmp_path / "alone")[0] == pytest.approx(log_of(run)[0], rel=1e-4)

    def test_the_audit_passes_it_and_finds_a_colour_that_sees_itself(self, run, plant):
        def subject():
            return Subject.open(Request(Settings.of(SETTINGS), str(run)))

        assert behaviour.causality(subject()).passed
        real = head.Head.__call__
        plant(head.Head, "__call__", lambda self, *inputs: real(self, *inputs).at[-1].add(1e-3 * inputs[-1][-1]))
        assert not behaviour.causality(subject()).passed


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "precision"), [*(("gpu", name) for name in ARITHMETICS), ("tpu", "mixed")])
def test_every_precision_reaches_every_product(platform, precision):
    policy = Policy(precision, platform)
    network = SMALL.clone(precision=policy, **FAR | {"coarse_levels": 1})
    batch = step.Batch(smooth_images(2)[None], None, np.int32([[0, 1]]))
    with jax.enable_x64(True):
        function = jax.jit(lambda p: step.loss_and_gradient(network, p, batch, np.int32(0), np.int32(1)))
        lowered = function.trace(params_of(network)).lower(lowering_platforms=(platform.replace("gpu", "cuda"),))
    assert program.check_precision(lowered.as_text(debug_info=True), policy).passed
    assert program.check_types(lowered.as_text(debug_info=True)).passed


def test_muon_and_weight_decay_reach_every_kernel_and_nothing_else():
    network = SMALL.clone(n_classes=2, **FAR)
    chosen = jax.tree.leaves_with_path(Update.of(Settings(), network).is_matrix(params_of(network)))
    assert [path for path, is_chosen in chosen if is_chosen != (path[-1].key == "kernel")] == []


@pytest.mark.slow
def test_a_rounded_sampler_is_checked_by_drawing_only_the_top_rows_again(monkeypatch):
    real, drawn = sampling._draw, []

    def draw(network, cached):
        return lambda shared, batch: drawn.append(batch[0].shape[1]) or real(network, cached)(shared, batch)

    monkeypatch.setattr(sampling, "_draw", draw)
    monkeypatch.setattr(sampling, "_CHECKED_PIXELS", 8)
    sampler = sampling.Sampler(
        SMALL.clone(precision="bf16", n_resnet=1), devices.share(params_of(SMALL.clone(n_resnet=1)))
    )
    sampler.sample(sampling.blank(1, (5, 4, 3), None), sampling.Options())
    assert drawn == [5, 2]
