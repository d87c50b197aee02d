import hypothesis
import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image

import pixelcnn
from pixelcnn.data.split import Split
from pixelcnn.storage import heatmaps, pictures
from tests.support import save_folder, smooth_images

PARTS = ("", "../", "/", "d/"), ("a", "A"), ("", "-2", ".png"), (".png", ".jpg")


def named(*names):
    return pictures.file_names(Split(None, (1, 1, 1), np.arange(len(names)), names=names))


def test_files_keep_their_source_s_name_and_folder():
    found = named("a/cat.jpg", "dog.v2.JPG", "b/cat.jpg", "b/Cat.png", "../../up.png", "/root.png", "a/cat.jpg")
    assert found == ["a/cat.png", "dog.v2.png", "b/cat.jpg.png", "b/Cat.png.png", "up.png", "root.png", "a/cat-2.png"]


@hypothesis.given(st.lists(st.tuples(*map(st.sampled_from, PARTS)).map("".join), min_size=1))
def test_no_two_images_share_a_file_and_none_leaves_the_folder(names):
    found = named(*names)
    assert len({name.casefold() for name in found}) == len(names)
    assert not [name for name in found if name.startswith(("/", ".."))]


@pytest.mark.parametrize(("worst", "top"), [(6, 8), (29.5, 30)])
def test_a_heat_map_stands_beside_its_image_and_its_scale_reaches_the_worst_pixel(worst, top):
    image, bits, colours = smooth_images(1, (32, 32, 3))[0], np.full((32, 32), 3.0), mpl.colormaps["inferno"]
    bits[20, 9] = worst
    picture = np.array(heatmaps.draw(image, bits, 8))
    original, shown = picture[4:256:8, 4:256:8], picture[4:256:8, 268::8]
    ring = (shown == [0, 229, 255]).all(axis=-1)
    np.testing.assert_equal(original[~ring], image[~ring])
    np.testing.assert_equal(shown[~ring], colours(bits / top, bytes=True)[..., :3][~ring])
    assert np.argwhere(ring).mean(axis=0) == pytest.approx([20, 9], abs=0.5)


def test_a_large_map_is_reduced_without_losing_its_worst_pixel():
    bits = np.zeros((3, 5000), np.float32)
    bits[1, 4000], bits[0, 7], bits[2, 0] = 16, 12, 12
    picture = np.array(heatmaps.draw(np.zeros((3, 5000, 1), np.uint8), bits, 8))
    assert (heatmaps.worst_pixel(bits), picture.shape[1]) == ((1, 4000), 2 * 1667 + 8)
    assert tuple(picture[0, 1675 + 1333]) == mpl.colormaps["inferno"](1.0, bytes=True)[:3]


def test_each_image_gets_its_own_heat_map_and_no_source_is_replaced(unbroken, cli, tmp_path):
    images = smooth_images(11)
    save_folder(tmp_path / "data", {"trip": images})
    flags = "evaluate", unbroken, f"--dataset={tmp_path}/data"
    assert cli(*flags, f"--heatmaps={tmp_path}/maps").status == 0
    bits = np.concatenate([*pixelcnn.load(unbroken).pixel_bits(images)])
    maps = [heatmaps.draw(*pair, 8).tobytes() for pair in zip(images, bits, strict=True)]
    assert maps[6] != maps[7] == Image.open(tmp_path / "maps/trip/00007.png").tobytes()

    cli(*flags, f"--heatmaps={tmp_path}/data").assert_refused("read and written")
    cli(*flags, f"--heatmaps={tmp_path}/map.png").assert_refused("must be a folder")
    one = f"--dataset={tmp_path}/data/trip/00003.png"
    cli(*flags[:2], one, f"--heatmaps={tmp_path}/data/trip").assert_refused("an input")
    np.testing.assert_equal(np.array(Image.open(tmp_path / "data/trip/00003.png")), images[3])
    save_folder(tmp_path, {"originals": images})
    cli(*flags[:2], one, f"--heatmaps={tmp_path}/originals").assert_refused("--overwrite")
    assert cli(*flags, f"--heatmaps={tmp_path}/maps", "--overwrite").status == 0
