import errno
import hashlib
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from pixelcnn import UserError
from pixelcnn.config import Settings
from pixelcnn.data import depth, preparation
from pixelcnn.data.batches import augment
from pixelcnn.data.dataset import Dataset
from pixelcnn.data.opening import open_source
from pixelcnn.data.recorded import reopen
from pixelcnn.data.source import Source
from pixelcnn.data.split import Split
from pixelcnn.training.layout import Layout
from tests.support import assert_same_run, change_json, save_folder, smooth_images

IMAGES = smooth_images(30, (3, 3, 3))


@pytest.fixture
def folder(tmp_path, cli):
    save_folder(tmp_path / "pictures", {"cat": IMAGES[:20], "dög": IMAGES[20:]})
    assert cli("prepare", tmp_path / "pictures", tmp_path / "prepared").out == f"{tmp_path}/prepared\n"
    return tmp_path / "prepared"


def test_training_from_it_gives_the_same_bits_as_from_the_source(cli, tiny, tiny_data, unbroken, tmp_path):
    assert cli("prepare", tiny_data, tmp_path / "data").status == 0
    assert cli("train", *tiny[1:], f"--dataset={tmp_path}/data", f"--workdir={tmp_path}/run").status == 0
    assert_same_run(tmp_path / "run", unbroken)
    assert cli("evaluate", tmp_path / "run", "--json").json() == cli("evaluate", unbroken, "--json").json()


@pytest.mark.parametrize("settings", [{}, {"validation_examples": 4}, {"n_bits": 3}])
def test_it_has_the_sources_images_names_classes_and_facts(settings, folder):
    ours, theirs = (Dataset.open(Settings(dataset=str(x), **settings)) for x in (folder, folder.parent / "pictures"))
    assert ours.facts | {"prepared": None} == theirs.facts
    np.testing.assert_equal((ours.test.images(), ours.test.labels), (theirs.test.images(), theirs.test.labels))
    assert (ours.train.name(-1), ours.classes) == (theirs.train.name(-1), ("cat", "dög"))


def test_one_of_its_splits_can_be_named(cli, tiny_data, tmp_path):
    folder = tmp_path / "prepared"
    assert cli("prepare", tiny_data, folder).status == 0
    np.testing.assert_array_equal(open_source(f"{folder}::test").train.images(), np.load(tiny_data)["x_test"])
    with pytest.raises(UserError, match="no part 'cats', only train and test"):
        open_source(f"{folder}::cats")
    assert open_source(f"{folder}::test", is_strict=False).test  # ignored, as a run of release 1.2 read it


def test_the_eleventh_class_keeps_its_name(tmp_path, cli):
    np.savez(tmp_path / "x.npz", x_train=smooth_images(12), y_train=np.arange(12))
    assert cli("prepare", tmp_path / "x.npz", tmp_path / "prepared").status == 0
    assert open_source(f"{tmp_path}/prepared").classes == tuple(map(str, range(12)))


def test_each_split_keeps_the_names_of_its_own_files(tmp_path, cli):
    save_folder(tmp_path / "pictures", {"test": IMAGES[:1], "train": IMAGES[1:3]})
    assert cli("prepare", tmp_path / "pictures", tmp_path / "prepared").status == 0
    found = open_source(f"{tmp_path}/prepared")
    assert (found.test.name(0), found.train.name(0)) == ("test/00000.png", "train/00000.png")


def test_a_start_reads_no_image_and_a_host_reads_only_its_own_rows(folder, monkeypatch):
    held_out = Settings(dataset=str(folder), validation_examples=4)
    recorded, read, images = json.loads(json.dumps(Dataset.open(held_out).facts)), [], Split.images
    monkeypatch.setattr(Split, "images", lambda split: read.extend(split.indices) or images(split))

    assert reopen(held_out, recorded, to_train=True).facts == recorded
    settings = Settings(dataset=str(folder), batch_size=8)
    data = Dataset.open(settings, in_memory=True)
    assert (data.facts["train_examples"] + data.facts["test_examples"], read) == (30, [])
    Layout(1, 2, 0).batch(settings, data.train, 1, host=1, hosts=4)
    assert len(read) == 2
    assert reopen(held_out.replace(validation_examples=5), recorded).hash != recorded["hash"]


def test_an_interrupted_one_is_not_read_and_is_done_again(cli, tiny_data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(preparation, "finish", interrupt)
        assert cli("prepare", tiny_data, tmp_path).status == 130
    with pytest.raises(UserError, match="did not finish"):
        open_source(str(tmp_path))
    assert cli("prepare", tiny_data, tmp_path).status == 0
    assert len(open_source(str(tmp_path)).test) == 11


def _resize_one(root):
    Image.new("RGB", (5, 4)).save(root / "pictures/cat/00003.png")


@pytest.mark.parametrize(
    ("source", "change", "words"),
    [
        ("x.npy", lambda root: np.save(root / "x.npy", 255 - IMAGES[:, :2]), "x.npy changed"),
        ("x.npy", lambda root: np.save(root / "x.npy", np.tile(IMAGES[:, :2], (1, 2, 1, 1))), "x.npy changed"),
        ("pictures", _resize_one, "cat/00003.png changed its size"),
        ("pictures", lambda root: Image.new("RGB", (3, 3)).save(root / "pictures/cat/00003.png"), "00003.png changed"),
        ("pictures", lambda root: Image.new("RGB", (3, 3)).save(root / "pictures/cat/new.png"), "new.png changed"),
    ],
)
def test_a_source_that_changes_midway_is_named_and_nothing_is_marked_whole(
    source, change, words, cli, tmp_path, monkeypatch
):
    np.save(tmp_path / "x.npy", IMAGES[:, :2])
    save_folder(tmp_path / "pictures", {"cat": IMAGES})
    write = preparation._write_images
    monkeypatch.setattr(depth, "_MOST_KEPT_BYTES", 0)  # as with a large folder
    monkeypatch.setattr(preparation, "_write_images", lambda *arguments: (change(tmp_path), write(*arguments))[1])
    cli("prepare", tmp_path / source, tmp_path / "new").assert_refused(words)
    with pytest.raises(UserError, match="did not finish"):
        open_source(str(tmp_path / "new"))


def test_the_stored_hash_is_that_of_the_stored_pixels(cli, tiny_data, tmp_path):
    assert cli("prepare", tiny_data, tmp_path).status == 0
    expected = hashlib.sha256(b"(11, 8, 8, 3)" + np.load(tmp_path / "test.npy").tobytes()).hexdigest()
    assert json.loads((tmp_path / "prepared.json").read_text())["facts"]["test_hash"] == expected


@pytest.mark.parametrize("killed", [False, True])
def test_the_same_command_works_after_it_filled_the_disk(killed, cli, tiny_data, tmp_path, monkeypatch):
    def fill(split, path, advance):
        path.write_bytes(b"all the room")
        raise KeyboardInterrupt if killed else OSError(errno.ENOSPC, "No space left on device")

    def write_if_there_is_room(path, value, write=preparation.files.write_json):
        if (tmp_path / "train.npy").exists() and (tmp_path / "train.npy").read_bytes() == b"all the room":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, value)

    monkeypatch.setattr(preparation.files, "write_json", write_if_there_is_room)
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "_write_images", fill)
        result = cli("prepare", tiny_data, tmp_path)
    if not killed:
        result.assert_refused(f"cannot write {tmp_path}: No space left")
    assert (tmp_path / "train.npy").exists() == killed
    assert cli("prepare", tiny_data, tmp_path).status == 0
    assert len(open_source(str(tmp_path)).train) == 40


def test_too_little_room_is_stated_in_a_fitting_unit(cli, tiny_data, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=700)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    cli("prepare", tiny_data, tmp_path).assert_refused("take 9.8 kB", "has 700 bytes free")  # 51 images of 8x8x3


def test_it_replaces_nothing(cli, folder, tiny_data):
    cli("prepare", tiny_data, folder).assert_refused("already holds prepared data")
    cli("prepare", tiny_data, folder.parent / "pictures").assert_refused("not an empty folder")
    cli("prepare", tiny_data, folder / "train.npy").assert_refused("not an empty folder")


@pytest.mark.parametrize(("n_bits", "channels"), [(8, 3), (12, 1)])
def test_images_of_several_sizes_give_the_same_crops_as_their_files(n_bits, channels, cli, tmp_path):
    generator, dtype = np.random.default_rng(0), np.uint8 if n_bits == 8 else np.uint16
    images = [generator.integers(0, 2**n_bits, (4 + i % 3, 9 - i % 5, channels), dtype) for i in range(12)]
    pictures = [image.squeeze() for image in images]
    save_folder(tmp_path / "files", {"train": pictures[:9], "test": pictures[9:]})
    assert cli("prepare", tmp_path / "files", tmp_path / "new").status == 0
    settings = Settings(dataset=f"{tmp_path}/new", crop_size=4, n_bits=n_bits)
    ours, theirs = Dataset.open(settings, in_memory=True), Dataset.open(settings.replace(dataset=f"{tmp_path}/files"))
    np.testing.assert_equal([*ours.train, *ours.test], images)
    assert (ours.train.mapped, ours.facts | {"prepared": None}) == (True, theirs.facts)
    np.testing.assert_equal(*(augment(data.train, settings, 1, np.arange(9)) for data in (ours, theirs)))
    with pytest.raises(UserError, match=r"\.png is \dx\d, but .*--crop_size"):
        Dataset.open(settings.replace(crop_size=None))


def test_images_of_several_sizes_may_be_given_one(cli, folder, tmp_path):
    Image.new("RGB", (5, 4)).save(tmp_path / "pictures/cat/odd.png")
    assert cli("prepare", tmp_path / "pictures", tmp_path / "new", "--image_size=2").status == 0
    assert open_source(str(tmp_path / "new")).train.images().shape == (31, 2, 2, 3)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda x: (x / "train.npy").write_bytes((x / "train.npy").read_bytes()[:-1]), r"train\.npy.*too short"),
        (lambda x: np.save(x / "train.npy", IMAGES[1:]), r"train\.npy has shape"),
        (lambda x: np.save(x / "train.npy", IMAGES.astype("u2")), r"train\.npy holds uint16"),
        (lambda x: (x / "train_labels.npy").unlink(), r"cannot read .*train_labels\.npy"),
        (lambda x: change_json(x / "prepared.json", lambda y: y | {"format_version": 4}), "upgrade"),
        (lambda x: change_json(x / "prepared.json", lambda y: y | {"splits": {}}), "damaged"),
    ],
)
def test_damage_is_named(damage, words, folder):
    damage(folder)
    with pytest.raises(UserError, match=words):
        open_source(str(folder))


def test_data_that_would_not_fit_in_memory_is_sent_to_prepare():
    huge = Split(None, (512, 512, 3), np.arange(10**7), mapped=False)
    with pytest.raises(UserError, match="pixelcnn prepare"):
        Dataset.of(Source({"train": huge}), Settings(), in_memory=True)
