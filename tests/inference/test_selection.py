import numpy as np
import pytest
from PIL import Image

from pixelcnn import UserError
from pixelcnn.config import Settings
from pixelcnn.inference import selection
from pixelcnn.storage.saved_model import SavedModel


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
