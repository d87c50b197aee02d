"""All that bears on a picture comes back from `compress`, or the file is refused. What is read, is read truly."""

import io
import os
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from pixelcnn import UserError
from pixelcnn.codec import container, picture_files
from pixelcnn.data.listing import on_disk
from pixelcnn.data.opening import open_source
from tests.support import smooth_images

PICTURE = Image.fromarray(smooth_images(1, (9, 11, 3))[0])
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ORDINARY = ("plain.png", "colour_profile.png", "gamma.png", "exif.png", "palette.png")


def again(path):
    """Without the codec, which only the pixels pass through."""
    return Image.open(io.BytesIO(picture_files.as_png(picture_files.read(*on_disk(path.parent, [path.name])))))


def encoded(kind, image=PICTURE, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("ending", ["png", "jpg", "tif", "webp"])
def test_the_pixels_the_profile_and_the_exif_come_back(ending, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Acme"})
    PICTURE.save(path := tmp_path / f"a.{ending}", icc_profile=PROFILE, exif=exif)
    found, source = again(path), Image.open(path)
    np.testing.assert_array_equal(found, source)
    assert found.info["icc_profile"] == PROFILE
    assert [found.getexif().get(tag) for tag in exif] == [source.getexif().get(tag) for tag in exif]


def test_a_jpegs_other_segments_come_back(tmp_path):
    iptc = b"8BIM\4\4\0\0\0\0\0\x0c\x1c\2\x50\0\7Someone"  # a by-line
    segments = [(0xED, b"Photoshop 3.0\0" + iptc), (0xEB, b"JP, a signature"), (0xFE, b"first"), (0xFE, b"second")]
    extra = b"".join(bytes([0xFF, marker]) + (len(data) + 2).to_bytes(2) + data for marker, data in segments)
    (path := tmp_path / "a.jpg").write_bytes(encoded("JPEG", extra=extra, icc_profile=PROFILE))
    text = again(path).text
    assert text.pop("Comment") == "second"
    kept = {name.removeprefix("Raw profile type "): bytes.fromhex(x.split()[-1]) for name, x in text.items()}
    assert kept == {"8bim": iptc, "APP11": b"JP, a signature", "COM": b"first"}


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize("kind", ["JPEG", "GIF"])
def test_a_comment_comes_back_in_either_encoding(kind, encoding, tmp_path):
    (path := tmp_path / f"a.{kind}").write_bytes(encoded(kind, comment="café".encode(encoding)))
    assert again(path).text["Comment"] == "café"


@pytest.mark.parametrize("options", [{}, {"dpi": (254, 127)}, {"description": "left edge truncated"}])
def test_a_tiff_keeps_its_resolution_and_gains_none(options, tmp_path):
    PICTURE.save(path := tmp_path / "a.tif", **options)
    assert again(path).info.get("dpi") == options.get("dpi")


@pytest.mark.parametrize(("ending", "bits"), [("png", 4), ("png", 8), ("gif", 8), ("bmp", 8)])
def test_a_palettes_indices_come_back_even_if_two_have_one_colour(ending, bits, tmp_path):
    image = Image.fromarray(np.arange(20, dtype=np.uint8).reshape(4, 5) % 5, "P")
    image.putpalette([9, 0, 0, 0, 9, 0, 0, 0, 9, 0, 9, 0, 7, 7, 7])
    image.save(path := tmp_path / f"a.{ending}", bits=bits, optimize=False)
    np.testing.assert_array_equal(again(path), image)
    assert again(path).getpalette()[:15] == image.getpalette()


def test_a_png_keeps_its_chunks_and_its_time_through_the_commands(cli, tmp_path):
    chunks = PngImagePlugin.PngInfo()
    for kind, content in {b"gAMA": b"\0\1\x86\xa0", b"cICP": b"\x09\x10\0\1", b"tEXt": b"Title\0A hill"}.items():
        chunks.add(kind, content)
    PICTURE.save(source := tmp_path / "a.png", pnginfo=chunks)
    os.utime(source, ns=(0, 1_563_062_400_123_456_789))
    assert cli("compress", source, tmp_path / "a.pxc").status == 0
    assert cli("decompress", tmp_path / "a.pxc", result := tmp_path / "b.png").status == 0
    assert (result.read_bytes(), result.stat().st_mtime_ns) == (source.read_bytes(), source.stat().st_mtime_ns)
    content = (tmp_path / "a.pxc").read_bytes()
    assert (content[4], content[22:30]) == (2, (1_563_062_400_123_456_789).to_bytes(8, "little"))
    assert container.pack(*container.unpack(content, "it")) == content


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jpg", encoded("JPEG") * 2, "after the picture's end"),
        ("a.png", encoded("PNG") + b"more", "after the picture's end"),
        ("a.ppm", encoded("PPM") * 2, "after the picture's end"),
        ("a.pgm", b"P5 1 1 100 \x07", "maximum value of 100"),
        ("a.bmp", encoded("BMP", PICTURE.convert("RGBA")), "fourth byte"),
        ("a.tif", encoded("TIFF", description="ImageJ=1.53\nimages=3"), "several frames"),
        ("a.tif", encoded("TIFF", tiffinfo={32997: 4}), "tag 32997"),
        ("a.tif", encoded("TIFF", PICTURE.convert("P")), "colour map"),
        ("a.png", encoded("PNG")[:-40], "not a readable image"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_kind_that_is_not_known_to_be_read_whole_is_refused(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{words}"):
        again(tmp_path / name)


@pytest.mark.parametrize("ending", ["png", "jpg", "tif", "webp", "bmp", "ppm", "gif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_each_formats_plain_kinds_come_back(mode, ending, tmp_path):
    PICTURE.convert(mode).save(path := tmp_path / f"a.{ending}", progressive=True)
    np.testing.assert_array_equal(again(path).convert("RGB"), Image.open(path).convert("RGB"))


def test_a_folders_good_files_are_done_and_the_others_are_listed(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "abcd":
        (tmp_path / f"in/{name}.png").write_bytes(encoded("PNG")[: 60 if name == "b" else None])
    cli("compress", tmp_path / "in", tmp_path / "packed").assert_refused("1 of 4", "b.png")
    os.truncate(tmp_path / "packed/a.pxc", 50)
    cli("decompress", tmp_path / "packed", tmp_path / "out").assert_refused("1 of 3", "a.pxc")
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["c.png", "d.png"]


def test_the_awkward_files_come_back_or_are_refused(shared, tmp_path):
    paths = [path for path in shared.glob("datasets/pictures/*") if path.suffix not in (".npy", ".md")]
    for path in paths:
        if path.name in ORDINARY:
            found, source = again(path), Image.open(path)
            np.testing.assert_array_equal(found, source)
            assert (found.info, found.getpalette()) == (source.info, source.getpalette())
        else:
            with pytest.raises(UserError, match=path.name):
                again(path)
    assert len(paths) > len(ORDINARY)


@pytest.mark.parametrize(
    "name",
    "signed_8_bit.tif white_is_zero_16_bit.tif maxval_4095.pgm planar_rgb_16_bit.tif colour_map_8_bit.tif "  # noqa: SIM905
    "planar_grey_alpha.tif".split(),
)
def test_a_file_that_would_be_misread_is_refused_except_to_a_run_that_began_with_it(name, shared, tmp_path):
    path = shutil.copy(shared / "datasets/pictures" / name, tmp_path)
    with pytest.raises(UserError, match=f"{name} has .*not read"):
        open_source(path)
    assert open_source(path, is_strict=False).train.shape[:2] == (12, 16)
