import shutil

import numpy as np
import pytest
from PIL import Image

from pixelcnn import UserError
from pixelcnn.config import Settings
from pixelcnn.inference import selection
from pixelcnn.storage import trees
from pixelcnn.storage.models import describe
from pixelcnn.storage.records import SavedModel
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training.job import Job
from tests.support import change_json, released, save_folder, smooth_images, state_of


def labels_for(classes, folders, root):
    for name in folders:
        (root / name).mkdir()
        Image.new("RGB", (2, 2)).save(root / name / "a.png")
    data = {"image_shape": [2, 2, 3], "classes": classes}
    model = SavedModel(Settings(class_conditional=True), {"data": data}, 0, {})
    return selection.other_images(model, str(root), "test", None, None).labels.tolist()


@pytest.mark.parametrize(
    ("classes", "folders", "expected"),
    [("abcd", "bd", [1, 3]), ("abcd", "23", [2, 3]), ("1234", "23", [1, 2]), ("012", "abc", [0, 1, 2])],
)
def test_folders_get_the_models_numbers_for_their_classes(classes, folders, expected, tmp_path):
    assert labels_for(list(classes), folders, tmp_path) == expected


@pytest.mark.parametrize("classes", ["abc", "012"])
def test_folders_that_cannot_be_matched_are_refused(classes, tmp_path):
    with pytest.raises(UserError, match="no class"):
        labels_for(list(classes), "bx", tmp_path)


def test_arrays_are_not_silently_left_at_their_size(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1, 2, 2, 3), np.uint8))
    model = SavedModel(Settings(image_size=8), {"data": {"image_shape": [8, 8, 3]}}, 0, {})
    assert selection.other_images(model, f"{tmp_path}/x.npy", "test", None).shape == (2, 2, 3)
    with pytest.raises(UserError, match="image files only"):
        selection.other_images(model, f"{tmp_path}/x.npy", "test", None, 8)


def numbered_model(classes):
    return SavedModel(Settings(class_conditional=True), {"data": {"image_shape": [8, 8, 3], "classes": classes}}, 0, {})


@pytest.mark.parametrize(("classes", "expected"), [(["1", "2", "3"], [0, 1]), (["02", "01"], [1, 0]), ("abc", [1, 2])])
def test_an_arrays_labels_are_matched_by_name_first(classes, expected, tmp_path):
    np.savez(tmp_path / "x.npz", image=smooth_images(2), label=[1, 2])
    found = selection.other_images(numbered_model(classes), f"{tmp_path}/x.npz", "test", None)
    assert found.labels.tolist() == expected


def test_a_number_that_could_be_a_name_or_a_position_is_refused(tmp_path):
    np.savez(tmp_path / "x.npz", image=smooth_images(2), label=[0, 1])
    with pytest.raises(UserError, match="no class '0'; its classes are 1, 2, 3"):
        selection.other_images(numbered_model(["1", "2", "3"]), f"{tmp_path}/x.npz", "test", None)


def test_fine_tuning_gives_each_class_the_weights_of_its_own_name(tmp_path, capfd):
    parent = released("1.0") / "labelled"  # cat and dog
    images = iter(smooth_images(16, (5, 6, 1), seed=3).reshape(4, 4, 5, 6))
    data = save_folder(
        tmp_path / "data", {f"{split}/{name}": next(images) for split in ("train", "test") for name in ("dog", "eel")}
    )
    settings = describe(parent).settings.replace(init_from=str(parent), dataset=str(data))
    params = trees.flatten(Job.prepare(settings, RunDirectory(tmp_path / "run")).first_params())
    cat, dog = state_of(parent)["ema/left/decoder_1/class_bias"]
    np.testing.assert_allclose(params["left/decoder_1/class_bias"], [dog, (cat + dog) / 2])
    assert "new to the model, and start from the mean of its own: eel" in capfd.readouterr().err


@pytest.mark.parametrize(("array", "split"), [("x_train", "train"), ("x_test", "test")])
def test_evaluating_a_run_whose_data_has_changed_is_refused(array, split, run_copy, tiny_data, cli, tmp_path):
    data = shutil.copy(tiny_data, tmp_path / "data.npz")
    change_json(run_copy / "config.json", lambda config: config | {"dataset": str(data)})
    command = "evaluate", run_copy, f"--split={split}", "--eval_examples=11"
    assert cli(*command).status == 0
    np.savez(data, **dict(np.load(data)) | {array: 255 - np.load(data)[array]})
    cli(*command).assert_refused("data.npz has changed")
