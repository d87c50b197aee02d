import contextlib
import dataclasses
import struct
import zlib

import hypothesis
import jax
import numpy as np
import pytest
import skimage.data
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import pixelcnn
from pixelcnn.codec import container, fixed
from pixelcnn.storage import model_file, models, trees
from tests.codec import reference_decoder
from tests.support import finish, random_params, save_folder, smooth_images, start, succeed

PHOTO = skimage.data.astronaut()[100:, 200:]
MODEL = models.locate("photos-lean")
NOISE = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)


@pytest.fixture(scope="module")
def content():
    return pixelcnn.compress(PHOTO[:12, :20])


def resealed(content):
    """With the checksum that the change has spoiled put right."""
    return content[:-4] + struct.pack("<I", zlib.crc32(content[:-4]))


def random_model(path, channels=3, scale=1.0, **settings):
    saved = models.open_model("photos-lean")
    record = saved.record | {"data": saved.record["data"] | {"image_shape": [8, 8, channels], "classes": ["a"]}}
    saved = dataclasses.replace(saved, settings=saved.settings.replace(**settings), record=record)
    params = jax.tree.map(lambda x: x * np.float32(scale), random_params(saved.network(), channels))
    model_file.write(path, dataclasses.replace(saved, weights={"ema": trees.flatten(params)}))
    return path


@pytest.mark.parametrize(
    "image",
    [
        PHOTO[:12, :20],
        PHOTO[:14, :14, 1],
        PHOTO[:14, :14, :1],
        np.dstack([PHOTO[:9, :14], PHOTO[20:29, :14, 0]]),
        np.dstack([PHOTO[:9, :14, 0], np.full((9, 14), 255, np.uint8)]),
        np.where(NOISE[:12, :20] < 20, 255 * (NOISE[:12, :20] % 2), PHOTO[:12, :20]),
        PHOTO[:40, :1],
        PHOTO[:1, :1],
    ],
    ids=lambda image: "x".join(map(str, image.shape)),
)
def test_a_picture_comes_back_here_and_from_a_decoder_written_from_the_manual(image):
    data = pixelcnn.compress(image)
    assert len(data) < image.size or image.size < 50
    np.testing.assert_array_equal(pixelcnn.decompress(data), image, strict=True)
    np.testing.assert_array_equal(reference_decoder.decode(data, MODEL).reshape(image.shape), image)


def test_a_picture_of_several_tiles_comes_back():
    image = np.full((1030, 390, 3), 7, np.uint8)
    image[515:, 195:] = NOISE[0, 0]
    wide = skimage.data.astronaut()[:5, :390]
    assert len(pixelcnn.compress(image)) == 26 + 4 * (4 + 3)
    for one in (image, wide):
        np.testing.assert_array_equal(pixelcnn.decompress(pixelcnn.compress(one)), one)


def test_noise_grows_by_the_header_alone():
    data = pixelcnn.compress(NOISE)
    assert len(data) == NOISE.size + 30
    np.testing.assert_array_equal(pixelcnn.decompress(data), NOISE)


@pytest.mark.slow
def test_the_bytes_are_the_float_models_likelihood_and_the_coders_states():
    image = PHOTO[:96, :48]
    bits = 8 * (len(pixelcnn.compress(image)) - 30 - 3.5 * 16) / image.size
    assert bits == pytest.approx(pixelcnn.load("photos-lean").bits_per_dim(image[None])[0], abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "scale", "sizes"), [(1, 0.1, (1, 3, 1)), (3, 30, (2, 5, 3))])
def test_any_lean_model_serves_even_where_every_limit_is_reached(channels, scale, sizes, tmp_path):
    """The larger weights make a useless model, so the tile is coded directly, with no turning to its raw bytes."""
    from pixelcnn.codec import pictures, tiles

    settings = dict(zip(("n_resnet", "n_feature", "n_logistic_mix"), sizes, strict=True))
    path, image = random_model(tmp_path / "m.safetensors", channels, scale, **settings), PHOTO[:7, :8, :channels]
    codec = pictures.Codec(path)
    tile = tiles.encode(codec._weights, image)
    np.testing.assert_array_equal(tiles.decode(codec._weights, image.shape, tile), image)
    header = container.Header(*image.shape, codec._fingerprint, zlib.crc32(image.tobytes()))
    np.testing.assert_array_equal(reference_decoder.decode(container.pack(header, [tile]), path), image)


@pytest.mark.slow
def test_another_instruction_set_and_64_bit_types_give_the_same_bytes(content, tmp_path):
    Image.fromarray(PHOTO[:12, :20]).save(tmp_path / "a.png")
    env = {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2", "JAX_ENABLE_X64": "1", "JAX_NUM_CPU_DEVICES": "1"}
    succeed("compress", tmp_path / "a.png", tmp_path / "a.pxc", env=env)
    assert container.pack(*container.unpack((tmp_path / "a.pxc").read_bytes(), "it")[:2]) == content


def test_no_entry_of_a_table_is_near_a_tie():
    assert min(np.abs(table % 1 - 0.5).min() for table in fixed.real_tables().values()) > 1e-7


def test_every_cut_and_every_flipped_bit_is_refused_before_decoding(content):
    flips = (
        bytes(x ^ (1 << bit) * (i == at) for i, x in enumerate(content)) for at in range(len(content)) for bit in (0, 7)
    )
    for damaged in (*(content[:length] for length in range(len(content))), content + b"\0", *flips):
        with pytest.raises(pixelcnn.UserError):
            container.unpack(damaged, "it")


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.dictionaries(st.integers(0, 29), st.integers(0, 255), max_size=4), st.binary(max_size=9))
def test_the_parser_refuses_a_changed_header_or_gives_tiles_that_fit_it(content, changes, more):
    changed = resealed(bytes(changes.get(i, x) for i, x in enumerate(content)) + more)
    with contextlib.suppress(pixelcnn.UserError):
        header, tiles, metadata = container.unpack(changed, "it")
        assert (container.pack(header, tiles, metadata), len(tiles)) == (changed, len([*header.tiles()]))
        assert 0 < np.prod(header.shape) <= 4 * 10**8


@pytest.mark.parametrize("at", [5, 7, 18, 26, 60, -5], ids=["rows", "columns", "checksum", "state", "stream", "end"])
def test_a_change_behind_a_right_checksum_never_gives_a_wrong_picture(at, content):
    changed = bytearray(content)
    changed[at] ^= 1
    with pytest.raises(pixelcnn.UserError, match="damaged"):
        pixelcnn.decompress(resealed(bytes(changed)))


@pytest.mark.parametrize(
    ("at", "new", "words"),
    [
        (4, b"\3", "upgrade"),
        (5, b"\xff" * 4, "100 megapixels"),
        (5, b"\x10\x27" * 2, "does not fit"),
        (9, b"\5", "5 channels"),
    ],
)
def test_an_absurd_header_is_refused_by_name_with_no_output(at, new, words, content, cli, tmp_path):
    (tmp_path / "a.pxc").write_bytes(resealed(content[:at] + new + content[at + len(new) :]))
    cli("decompress", tmp_path / "a.pxc", tmp_path / "a.png").assert_refused("a.pxc", words)
    assert not (tmp_path / "a.png").exists()


@pytest.mark.parametrize("side", [10_000, 65_535])
def test_a_header_that_claims_a_huge_picture_is_refused_in_less_memory_than_its_pixels(side, content, tmp_path):
    (tmp_path / "a.pxc").write_bytes(resealed(content[:5] + struct.pack("<HH", side, side) + content[9:]))
    capped = "import resource as r; r.setrlimit(r.RLIMIT_DATA, (2**28,) * 2); from pixelcnn.cli import main; main()"
    options = {"program": ("-c", capped), "env": {"OPENBLAS_NUM_THREADS": "1"}, "cwd": tmp_path}
    finish(start("decompress", "a.pxc", "a.png", **options)).assert_refused("a.pxc is damaged", "its header")
    assert not (tmp_path / "a.png").exists()


def test_a_wrong_model_is_refused(content, tmp_path):
    with pytest.raises(pixelcnn.UserError, match="another model"):
        pixelcnn.decompress(content, random_model(tmp_path / "m.safetensors"))
    far = {"coarse_levels": 1, "block_grid": True, "attention_layers": 1}
    for how, words in {"class_conditional": True, "n_bits": 5, "scale": 1e6, "channels": 1, **far}.items():
        with pytest.raises(pixelcnn.UserError, match={"scale": "diverged", "channels": "grey"}.get(how, how)):
            pixelcnn.compress(NOISE, random_model(tmp_path / "m.safetensors", **{how: words}))
    with pytest.raises(pixelcnn.UserError, match="network=lean"):
        pixelcnn.compress(NOISE, "cifar10-small")


@pytest.mark.parametrize("array", [NOISE / 255, NOISE[None], NOISE[:0], np.int16(NOISE) + 9, np.zeros((2, 2, 5), int)])
def test_an_array_that_is_no_8_bit_picture_is_refused(array):
    with pytest.raises(pixelcnn.UserError, match="the image"):
        pixelcnn.compress(array)


def test_a_folder_comes_back_under_its_names(cli, tmp_path):
    images = smooth_images(2, (9, 11, 3))
    source = save_folder(tmp_path / "in [1]", {"trip": images})
    (source / "notes.txt").write_text("not a picture")
    (source / ".hidden").mkdir()
    tags = PngImagePlugin.PngInfo()
    tags.add_itxt("XML:com.adobe.xmp", "<x/>")  # to look for an orientation, Pillow then decodes the picture
    Image.fromarray(images[1]).save(source / "trip/00001.png", pnginfo=tags)
    logo = Image.fromarray(images[0]).convert("P")
    logo.save(source / "logo.gif", transparency=logo.getpixel((0, 0)))
    result = cli("compress", source, tmp_path / "packed", "--json")
    size = sum(path.stat().st_size for path in tmp_path.glob("packed/**/*.pxc"))
    assert (result.json()["bytes"], result.json()["bpd"]) == (size, 8 * size / (9 * 11 * 7))
    assert "notes.txt, .hidden" in result.err
    assert cli("decompress", tmp_path / "packed", tmp_path / "out").status == 0
    np.testing.assert_array_equal(Image.open(tmp_path / "out/trip/00001.png"), images[1])
    np.testing.assert_array_equal(
        Image.open(tmp_path / "out/logo.png").convert("RGBA"), Image.open(source / "logo.gif").convert("RGBA")
    )

    cli("decompress", tmp_path / "packed", source).assert_refused("--overwrite")
    cli("compress", tmp_path / "packed/logo.pxc", source / "trip/00000.png").assert_refused("must end in .pxc")
    cli("compress", source, tmp_path / "one.pxc").assert_refused("must be a folder")
    cli("decompress", source / "logo.gif", tmp_path / "x.png").assert_refused("not a file that")


@pytest.mark.parametrize(
    ("name", "mode", "options", "words"),
    [
        ("a.png", "I;16", {}, "more than 8 bits"),
        ("a.ppm", None, {}, "more than 8 bits"),
        ("a.tif", "CMYK", {}, "CMYK"),
        ("a.tif", "RGBX", {}, "not plain transparency"),
        ("a.png", "1", {"transparency": 0}, "grey of under 8 bits"),
        ("a.tif", "L", {"save_all": True, "append_images": [Image.new("L", (4, 4))]}, "several frames"),
    ],
)
def test_what_would_be_lost_is_refused(name, mode, options, words, cli, tmp_path):
    (folder := tmp_path / "in").mkdir()
    if mode:
        Image.new(mode, (4, 4)).save(folder / name, **options)
    else:
        (folder / name).write_text("P3 1 1 65535 1 2 60000")
    cli("compress", folder, tmp_path / "out").assert_refused(name, words)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_every_sample_file_comes_back_as_it_looks_or_is_refused(shared, cli, tmp_path):
    for path in sorted(shared.glob("images/*.png")):
        result = cli("compress", path, tmp_path / "a.pxc", "--overwrite")
        if path.stem.endswith("16"):
            result.assert_refused("more than 8 bits")
        else:
            assert (result.status, cli("decompress", tmp_path / "a.pxc", tmp_path / "a.png", "--overwrite").status) == (
                0,
                0,
            )
            np.testing.assert_array_equal(*(Image.open(x).convert("RGBA") for x in (tmp_path / "a.png", path)))
