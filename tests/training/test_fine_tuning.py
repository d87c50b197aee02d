"""`--init_from=MODEL --dataset=FOLDER` is a whole command, and hands over weights no worse than the model's."""

import json
import shutil

import numpy as np
import pytest
import skimage.data

import pixelcnn
from pixelcnn.storage import metrics
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training import hooks, recipe
from pixelcnn.training.job import Job
from tests.support import TINY, assert_same_run, log_of, save_folder, saved_steps, smooth_images

NEW = smooth_images(60, seed=7) // 2 + np.random.default_rng(0).integers(0, 4, (60, 8, 8, 3), np.uint8)


@pytest.fixture
def folder(tmp_path):
    return str(save_folder(tmp_path / "new", {"": NEW}))


@pytest.mark.parametrize("preset", [None, "lean", "quick", "configs/record.py"])
def test_the_recipe_suits_the_data_whatever_the_preset(preset, folder):
    found = recipe.resolve(preset, {"init_from": "photos-lean", "dataset": folder})
    assert (found.batch_size, found.learning_rate, found.dropout_rate, found.patience) == (8, 0.0003, 0, 4)
    assert 3 <= found.validation_examples <= 8
    assert found.schedule == "constant"


def test_what_the_user_gives_wins(folder):
    given = {"init_from": "photos-lean", "dataset": folder}
    for chosen in ({"learning_rate": 0.009, "batch_size": 5}, {"validation_examples": 9, "optimizer": "adam"}):
        for found in (recipe.resolve("lean", given | chosen), recipe.resolve(chosen, given)):
            assert found.to_dict().items() >= (chosen | {"patience": 4}).items()
    assert recipe.resolve(None, given | {"num_steps": 900}).patience == 0
    assert recipe.resolve(None, given | {"validation_examples": 0}).patience is None


def test_a_run_on_its_parents_own_data_keeps_its_preset_and_its_last_step(unbroken, tiny_data):
    found = recipe.resolve("quick", {"init_from": str(unbroken), "dataset": str(tiny_data)})
    assert (found.learning_rate, found.patience) == (recipe.read_config("quick")["learning_rate"], None)


@pytest.mark.parametrize(("parent", "setting"), [("cifar10-lean", "image_size"), ("photos-lean", "crop_size")])
def test_large_pictures_of_several_sizes_are_made_as_small_as_the_parents_were(parent, setting, tmp_path):
    folder = save_folder(tmp_path / "p", {"": [skimage.data.chelsea()[i : 50 + 2 * i, :70] for i in range(12)]})
    assert getattr(recipe.resolve(None, {"init_from": parent, "dataset": str(folder)}), setting) == 32


@pytest.mark.parametrize(("best", "last"), [(0, 4), (4, 8)])
def test_it_stops_after_its_best_step_and_hands_that_over(best, last, unbroken, folder, cli, tmp_path, monkeypatch):
    def scores(job, stop, step, state):
        return {"step": step, "test_bpd": 5.0 + step, "test_examples": 1, "validation_bpd": 5.0 + abs(step - best)}

    monkeypatch.setattr(hooks, "scores", scores)
    defaults = pixelcnn.config.Settings()
    recipe_ = {name: getattr(defaults, name) for name in ("optimizer", "beta1", "beta2", "clip_norm")}  # as compiled
    settings = TINY | recipe_ | {"eval_every_steps": 2, "patience": 2, "workdir": (run := tmp_path / "run")}
    for _ in range(2):
        assert pixelcnn.train(settings | {"workdir": str(run)}, init_from=unbroken, dataset=folder).step == best
        assert ([line["step"] for line in log_of(run) if "test_bpd" in line][-1], best in saved_steps(run)) == (
            last,
            True,
        )
    assert cli("export", run, tmp_path / "m.safetensors").status == 0
    assert cli("evaluate", tmp_path / "m.safetensors", "--json").json()["step"] == best
    assert (pixelcnn.load(run).fingerprint == pixelcnn.load(unbroken).fingerprint) == (best == 0)
    [row] = cli("report", run, "--json").json()["runs"]
    assert (row["status"], row["value"]) == ("finished", 5 + best)


@pytest.mark.parametrize(("examples", "best"), [(3, 0), (60, 10)])
def test_a_small_gain_replaces_the_parent_only_if_many_images_show_it(examples, best):
    scores = {0: 2.901, 5: 2.895, 10: 2.891, 15: None, 20: 2.93}
    lines = [{"step": step, "validation_bpd": x, "validation_examples": examples} for step, x in scores.items()]
    assert metrics.best_steps(lines)[0] == best
    assert [metrics.has_stalled(lines, patience) for patience in (2, 3, 0, None)] == [True, False, False, False]


@pytest.mark.slow
def test_the_readmes_command_improves_a_packaged_model_on_unseen_pictures_and_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patches = skimage.data.immunohistochemistry()[:128, :128].reshape(8, 16, 8, 16, 3).swapaxes(1, 2)
    patches = patches.reshape(64, 16, 16, 3)[np.random.default_rng(0).permutation(64)]
    flags = (
        "train",
        "--config=lean",
        "--init_from=photos-lean",
        f"--dataset={save_folder(tmp_path / 'p', {'': patches[:36]})}",
    )
    assert cli(*flags, "--num_steps=120", "--keep_every_steps=100").status == 0
    [run] = tmp_path.glob("runs/*")
    before, after = (pixelcnn.load(model).bits_per_dim(patches[36:]).mean() for model in ("photos-lean", run))
    assert after < before - 0.05

    whole = shutil.copytree(run, tmp_path / "whole")
    for step in (step for step in saved_steps(run) if step > 100):
        shutil.rmtree(run / f"checkpoints/{step}")
    assert "Resuming from step 100" in cli(*flags, "--num_steps=120").err
    assert_same_run(run, whole)


def test_it_reads_a_dark_folder_as_its_parent_would(run_copy, tmp_path):
    for name, change in (("config.json", {"n_bits": 5}), ("run.json", {})):
        content = json.loads((run_copy / name).read_text()) | change
        content.get("data", {})["dropped_bits"] = 3
        (run_copy / name).write_text(json.dumps(content))
    np.save(tmp_path / "dark.npy", NEW // 8)
    settings = recipe.resolve(None, {"init_from": str(run_copy), "dataset": f"{tmp_path}/dark.npy"})
    assert Job.prepare(settings, RunDirectory(tmp_path / "next")).data.train.images().max() == NEW.max() // 64


def test_a_grey_fine_tune_logs_bits_for_each_grey_value(unbroken, tiny, cli, tmp_path):
    logs = []
    for name, images in (("grey", NEW[..., :1]), ("colour", NEW[..., :1].repeat(3, -1))):
        np.save(tmp_path / f"{name}.npy", images)
        flags = *tiny, "--optimizer=adam", "--beta1=0.95", "--beta2=0.9995", "--clip_norm=none", "--num_steps=3"
        flags += f"--init_from={unbroken}", f"--dataset={tmp_path}/{name}.npy", f"--workdir={tmp_path}/{name}"
        assert cli("train", *flags).status == 0
        logs.append([x for line in log_of(tmp_path / name) for key, x in line.items() if "bpd" in key])
    np.testing.assert_allclose(logs[0], 3 * np.array(logs[1]), rtol=1e-6)


def test_among_colour_pictures_a_grey_ones_training_score_is_for_its_own_values(tiny, cli, tmp_path):
    logged = []
    for name, channels in (("grey", 0), ("colour", [0, 0, 0])):
        train = [*np.zeros((4, 8, 8, 3), np.uint8)[..., channels], *np.zeros((4, 8, 8, 3), np.uint8)]
        save_folder(tmp_path / name, {"train": train, "test": NEW[:11]})
        cli("train", *tiny, f"--dataset={tmp_path}/{name}", "--num_steps=1", f"--workdir={tmp_path}/r{name}")
        logged.append(log_of(tmp_path / f"r{name}")[0])
    # Half of the batch counts three times. The images differ only by their dropout.
    assert logged[0]["train_bpd"] == pytest.approx(2 * logged[1]["train_bpd"], rel=0.05)
    assert logged[0]["grad_norm"] == logged[1]["grad_norm"]
