import numpy as np
import pytest
from PIL import Image

import pixelcnn
from pixelcnn.inference import masks
from tests.support import save_folder, smooth_images

IMAGES = smooth_images(5, seed=3)
HOLE = np.pad(np.ones((3, 4), bool), ((2, 3), (1, 3)))


@pytest.fixture(scope="module")
def model(unbroken):
    return pixelcnn.load(unbroken)


def test_only_the_masked_pixels_change_and_they_see_only_earlier_ones(model):
    filled = model.complete(IMAGES, mask=HOLE)
    np.testing.assert_equal(filled[:, ~HOLE], IMAGES[:, ~HOLE])
    assert (filled[:, HOLE] != IMAGES[:, HOLE]).mean() > 0.8
    later, earlier = IMAGES.copy(), IMAGES.copy()
    later[:, HOLE], later[:, 5:], earlier[:, :2] = 0, 255, 255 - IMAGES[:, :2]
    np.testing.assert_equal(model.complete(later, mask=HOLE)[:, HOLE], filled[:, HOLE])
    assert (model.complete(earlier, mask=HOLE)[:, HOLE] != filled[:, HOLE]).any()


def test_a_mask_of_whole_rows_is_keep_rows(model):
    np.testing.assert_equal(model.complete(IMAGES, mask=np.indices((8, 8))[0] >= 3), model.complete(IMAGES, 3))


def test_the_best_of_several_draws_is_the_likeliest_whole_image(model):
    candidates = model.complete(IMAGES[[0] * 5], mask=HOLE)
    scores = model.bits_per_dim(candidates)
    assert len(set(scores)) == 5
    np.testing.assert_equal(model.complete(IMAGES[:1], mask=HOLE, draws=5)[0], candidates[scores.argmin()])
    two = model.complete(IMAGES[[0, 1] * 3][:5], mask=HOLE)[:4].reshape(2, 2, 8, 8, 3)
    best = model.bits_per_dim(two.reshape(4, 8, 8, 3)).reshape(2, 2).argmin(axis=0)
    np.testing.assert_equal(model.complete(IMAGES[:2], mask=HOLE, draws=2, batch_size=5), two[best, [0, 1]])


@pytest.mark.parametrize("form", ["1", "L", "RGB", "ones", "red"])
def test_a_mask_is_read_however_it_was_saved(form, tmp_path):
    special = {"ones": HOLE.astype(np.uint8), "red": (HOLE[..., None] * [200, 0, 0]).astype(np.uint8)}
    picture = Image.fromarray(special[form]) if form in special else Image.fromarray(HOLE).convert(form)
    picture.save(tmp_path / "mask.png")
    np.testing.assert_equal(masks.read(str(tmp_path / "mask.png"), None), HOLE)


def test_the_command_names_its_files_after_their_sources(model, unbroken, cli, tmp_path):
    save_folder(tmp_path / "data", {"cats": IMAGES})
    Image.fromarray(HOLE).save(tmp_path / "mask.png")
    flags = "sample", unbroken, f"--complete={tmp_path}/data"
    assert "12 white pixels" in cli(*flags, f"--mask={tmp_path}/mask.png", f"--output={tmp_path}/a").err
    np.testing.assert_equal(np.array(Image.open(tmp_path / "a/cats/00004.png")), model.complete(IMAGES, mask=HOLE)[4])
    cli(*flags, "--keep_rows=2", f"--output={tmp_path}/b")
    cli(*flags, "--keep_rows=2", "--keep_names", f"--output={tmp_path}/c")
    assert (tmp_path / "b/00004.png").read_bytes() == (tmp_path / "c/cats/00004.png").read_bytes()
    save_folder(tmp_path / "a", {"cats/cats": IMAGES})
    inputs = f"--complete={tmp_path}/a/cats", f"--mask={tmp_path}/mask.png"
    cli("sample", unbroken, *inputs, f"--output={tmp_path}/a/cats/cats").assert_refused("part of that data")


@pytest.mark.parametrize(
    ("mask", "flag", "words"),
    [
        (HOLE[:5], "--seed=0", "the mask is 8x5, but the images are 8x8"),
        (HOLE & False, "--seed=0", "marks no pixel"),
        (np.uint8(HOLE[..., None] * [255] * np.ones(4)), "--seed=0", "transparent"),
        (np.uint8(255 - HOLE[..., None] * [0, 255, 255]), "--seed=0", "bright everywhere"),
        (HOLE, "--keep_rows=1", "not both"),
        (HOLE, "--draws=2000000000", "count times draws"),
        (None, "--seed=0", "is not a file"),
    ],
)
def test_mistakes_are_refused(mask, flag, words, unbroken, tiny_data, cli, tmp_path):
    if mask is not None:
        Image.fromarray(mask).save(tmp_path / "mask.png")
    flags = f"--complete={tiny_data}", f"--mask={tmp_path}/mask.png", f"--output={tmp_path}/x.png"
    cli("sample", unbroken, *flags, flag).assert_refused(words)


@pytest.mark.slow
def test_each_hole_in_a_large_image_is_filled_from_its_surroundings(model):
    image, mask = smooth_images(1, (20, 900, 3)), np.zeros((20, 900), bool)
    mask[10:13, 700:704] = mask[3, 100] = True
    filled = model.complete(image, mask=mask)
    np.testing.assert_equal(filled[:, ~mask], image[:, ~mask])
    np.testing.assert_equal(filled[:, :, 656:736], model.complete(image[:, :, 656:736], mask=mask[:, 656:736]))
    assert (filled != image)[:, mask].any(axis=-1).all()


def test_a_vast_hole_is_refused_before_the_weights_are_read(unbroken, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("pixelcnn.cli.sample.load", None)
    Image.fromarray(np.eye(1025, dtype=bool)).save(picture := tmp_path / "mask.png")
    flags = f"--complete={picture}", f"--mask={picture}", f"--output={tmp_path}/x.png"
    cli("sample", unbroken, *flags).assert_refused("fill it in parts")


@pytest.mark.parametrize(("trained_side", "margin"), [(8, 32), (32, 32), (40, 40)])
def test_each_pixel_is_drawn_once_and_with_its_margin_where_windows_overlap(trained_side, margin):
    mask, line = np.zeros((512, 512), bool), np.arange(100, 400)
    mask[line, line - 80] = mask[50:80, 280:310] = True
    drawn, found = np.zeros(mask.shape, int), list(masks.windows(mask, trained_side))
    assert len(found) == 2
    for rows, columns, hole in found:
        drawn[rows, columns] += hole
        assert rows.start == 0 or not hole[:margin].any()
        assert columns.start == 0 or not hole[:, :margin].any()
    np.testing.assert_equal(drawn, mask)
