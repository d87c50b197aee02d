"""Which images are held out, and what a model's record of them is asked."""

import dataclasses
import hashlib
import json
import shutil

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image

from pixelcnn import UserError
from pixelcnn.config import Settings
from pixelcnn.data import cifar, held_out, recorded
from pixelcnn.data.dataset import Dataset, subset
from pixelcnn.data.held_out import SplitKeys
from pixelcnn.data.recorded import reopen
from pixelcnn.data.split import Split, keys_of
from pixelcnn.inference import selection
from pixelcnn.storage import split_keys
from pixelcnn.storage.models import describe
from pixelcnn.storage.records import Description
from tests.support import log_of, save_folder, smooth_images, write_run

IMAGES = smooth_images(140, seed=3) // 2 + np.random.default_rng(0).integers(0, 4, (140, 8, 8, 3), np.uint8)
SOME = st.lists(st.integers(0, 139), min_size=6, max_size=60).filter(lambda chosen: len(set(chosen)) > 5)


def divided(chosen, validation_examples=0, known=SplitKeys()):  # noqa: B008
    """Each split's numbers in `IMAGES`, and the record."""
    images = Split.of(IMAGES)[np.array(chosen)]
    splits = held_out.divide(images, None, None, validation_examples, known, "it")
    numbers = [set(split.indices) if split else set() for split in splits]
    return *numbers, Dataset(*splits, (), images.shape, earlier=known).keys


def test_a_key_is_as_the_manual_defines_it_and_ignores_how_the_image_is_stored():
    grey = IMAGES[:1, :, :5, :1]
    expected = int.from_bytes(hashlib.sha256(b"(8, 5)" + grey.tobytes()).digest()[:8], "little")
    assert [int(keys_of(x)[0]) for x in (grey, grey.repeat(3, -1), grey.astype("u2"))] == [expected] * 3
    assert int(keys_of(grey.reshape(1, 5, 8, 1))[0]) != expected


@hypothesis.given(SOME, st.integers(0, 2))
def test_copies_fall_on_one_side_and_the_record_gives_the_same_splits_again(chosen, validation_examples):
    train, validation, test, keys = divided(chosen, validation_examples)
    assert (len(train) + len(validation) + len(test), len(validation)) == (len(set(chosen)), validation_examples)
    assert test
    assert divided(chosen[::-1], validation_examples, keys)[:3] == (train, validation, test)


def test_adding_or_removing_images_moves_no_other():
    everything = divided(range(140))[2]
    assert 7 <= len(everything) <= 21
    for chosen in (range(100), range(101), range(30, 140), range(0, 140, 2)):
        assert divided(chosen)[2] == everything.intersection(chosen)


@hypothesis.given(SOME, SOME, st.integers(0, 2))
def test_no_image_that_a_parent_trained_on_is_held_out(first, second, validation_examples):
    trained, chose, _, keys = divided(first, 1)
    try:
        _, validation, test, later = divided(second, validation_examples, keys)
    except UserError:
        assert len(set(second) - trained) <= validation_examples + 1 + len(divided(range(140))[2].intersection(second))
    else:
        assert validation & trained == test & (trained | chose) == set()
        assert np.isin(keys.train, later.train).all()


def test_copies_in_the_users_own_splits_are_left_out_of_training(tmp_path):
    np.savez(tmp_path / "x.npz", x_train=IMAGES[:30], x_val=IMAGES[20:26], x_test=IMAGES[24:40])
    data = Dataset.open(Settings(dataset=f"{tmp_path}/x.npz"))
    np.testing.assert_equal(
        [x.images() for x in (data.train, data.validation, data.test)], np.split(IMAGES[:40], [20, 24])
    )
    with pytest.raises(UserError, match="no training image is left"):
        Dataset.open(Settings(dataset=f"{tmp_path}/x.npz::x_val", test_dataset=f"{tmp_path}/x.npz::x_train"))


def test_a_validation_split_that_repeats_the_test_split_is_left_out(tmp_path):
    np.savez(tmp_path / "x.npz", x_train=IMAGES[:30], x_val=IMAGES[30:40], x_test=IMAGES[30:40])
    data = Dataset.open(Settings(dataset=f"{tmp_path}/x.npz"))
    assert (len(data.train), data.validation, len(data.test)) == (30, None, 10)


def test_a_validation_dataset_is_never_the_test_split(tmp_path):
    np.save(tmp_path / "a.npy", IMAGES[:100])
    np.save(tmp_path / "b.npy", IMAGES[100:])
    data = Dataset.open(Settings(dataset=f"{tmp_path}/a.npy", validation_dataset=f"{tmp_path}/b.npy"))
    assert (len(data.validation), set(data.test.indices)) == (40, divided(range(100))[2])


def test_a_pictures_side_of_the_split_does_not_depend_on_image_size(cli, tmp_path):
    folder = save_folder(tmp_path / "p", {"": IMAGES[:60]})
    assert cli("prepare", folder, tmp_path / "small", "--image_size=4").status == 0
    found = Settings(dataset=str(folder), image_size=5), Settings(dataset=f"{tmp_path}/small")
    assert [set(Dataset.open(one).test.indices) for one in found] == [divided(range(60))[2]] * 2


@pytest.fixture
def trained(tiny, cli, tmp_path):
    """A run on a folder of 100 pictures with no splits, and that folder."""
    folder, run = save_folder(tmp_path / "p", {"": IMAGES[:100]}), tmp_path / "run"
    assert cli("train", *tiny, f"--dataset={folder}", "--num_steps=1", f"--workdir={run}").status == 0
    return run, folder


def test_a_run_and_its_export_score_only_what_they_did_not_train_on(trained, cli, tmp_path):
    (run, folder), model = trained, tmp_path / "m.safetensors"
    logged = log_of(run)[-1]["test_bpd"], log_of(run)[-1]["test_examples"]

    def score(*arguments):
        found = cli("evaluate", *arguments, "--json").json()
        return pytest.approx(found["bpd"]), found["examples"]

    assert cli("export", run, model).status == 0
    elsewhere = f"--dataset={shutil.copytree(folder, tmp_path / 'copy')}"
    assert [score(run), score(run, f"--dataset={folder}"), score(model, elsewhere)] == [logged] * 3
    assert [score(run, f"{elsewhere}::whole")[1], score(run, elsewhere, "--split=train")[1]] == [100, 100 - logged[1]]
    cli("evaluate", run, f"{elsewhere}/{min(divided(range(100))[0]):05d}.png").assert_refused(
        "none is unseen", "::whole"
    )

    for number in range(100, 140):
        Image.fromarray(IMAGES[number]).save(folder / f"0{number}.png")
    assert score(run) == logged
    (folder / f"{min(divided(range(100))[2]):05d}.png").unlink()
    cli("evaluate", run).assert_refused("has changed")


def test_a_fine_tune_on_its_parents_data_holds_out_nothing_that_the_parent_trained_on(trained, tiny, cli, tmp_path):
    run, folder = trained
    flags = "train", *tiny, f"--dataset={folder}", f"--init_from={run}", f"--workdir={tmp_path}/next", "--num_steps=1"
    cli(*flags, "--validation_examples=10").assert_refused("validation_examples=10", "not trained on")
    for number in sorted(divided(range(100))[0])[:7]:
        (folder / f"{number:05d}.png").unlink()
    assert cli(*flags).status == 0
    assert log_of(tmp_path / "next")[0] == {key: log_of(run)[-1][key] for key in ("test_bpd", "test_examples")} | {
        "step": 0
    }
    assert describe(tmp_path / "next").settings.patience is None


def test_detect_takes_no_training_image_for_a_usual_one(trained, cli, tmp_path):
    run, folder = trained
    train, _, test, _ = divided(range(100))
    np.save(tmp_path / "some.npy", IMAGES[sorted(train)[:30]])
    np.save(tmp_path / "new.npy", IMAGES[100:])
    flags = "detect", run, f"--outside={tmp_path}/new.npy", "--json"
    assert cli(*flags, f"--inside={folder}").json()["inside_examples"] == len(test)
    cli(*flags, f"--inside={tmp_path}/some.npy").assert_refused("none is unseen")


def older_model(path, **settings):
    """As release 1.2 recorded it."""
    settings = Settings(dataset=str(path), **settings)
    return Description(settings, {"data": reopen(settings, {"reader_version": 3}).facts})


def test_an_older_model_keeps_its_splits_and_knows_its_data_under_any_name(tmp_path):
    np.save(tmp_path / "a.npy", IMAGES[:100])
    model, drawn = older_model(tmp_path / "a.npy"), np.sort(np.random.RandomState(0).permutation(100)[:10])
    np.testing.assert_array_equal(selection.own_images(model, "test").images(), IMAGES[drawn])
    moved = shutil.move(tmp_path / "a.npy", tmp_path / "b.npy")
    np.testing.assert_array_equal(selection.other_images(model, str(moved)).images(), IMAGES[drawn])
    np.save(tmp_path / "a.npy", IMAGES[:101])
    with pytest.raises(UserError, match="kept no record"):
        selection.other_images(model, f"{tmp_path}/a.npy")


@pytest.mark.parametrize("name", ["all/pictures/a", "all/pictures::a", "all"])
def test_no_part_of_an_older_models_changed_data_passes_for_unseen(name, tmp_path):
    model = older_model(folder := save_folder(tmp_path / "all/pictures", {"a": IMAGES[:20], "b": IMAGES[20:40]}))
    Image.fromarray(IMAGES[40]).save(folder / "b/new.png")
    with pytest.raises(UserError, match="kept no record"):
        selection.other_images(model, f"{tmp_path}/{name}")


def test_an_older_runs_test_score_leaves_out_what_trained_or_chose_the_weights(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES[:20], x_test=IMAGES[15:30])
    np.testing.assert_array_equal(selection.own_images(older_model(tmp_path / "a.npz"), "test").images(), IMAGES[20:30])
    np.save(tmp_path / "b.npy", IMAGES[50:70])
    model = older_model(tmp_path / "b.npy", validation_dataset=f"{tmp_path}/a.npz")
    assert len(selection.own_images(model, "test")) == 35
    with pytest.raises(UserError, match="validated on every image"):
        selection.own_images(dataclasses.replace(model, record=model.record | {"chosen_by_validation": True}), "test")


def test_a_packaged_model_knows_cifar10s_images():
    keys = split_keys.of(describe("cifar10-lean"))
    assert [len(np.unique(one)) for one in (*keys, np.concatenate(keys))] == [50_000, 0, 10_000, 60_000]


@pytest.mark.parametrize(("command", "key"), [("status", "test_bpd"), ("report", "last_value")])
def test_a_run_that_took_its_test_images_for_training_images_has_no_test_score(command, key, cli, tmp_path):
    merged = save_folder(tmp_path / "merged", {"pets/train": IMAGES[:10], "pets/test": IMAGES[10:20]})
    apart = save_folder(tmp_path / "apart", {"train": IMAGES[:10], "test": IMAGES[10:20]})
    for folder in (merged, apart):
        facts = {"hash": folder.name, "test_hash": folder.name, "reader_version": 2}
        write_run(tmp_path / "runs", folder.name, [3.0], record={"data": facts}, dataset=str(folder))
    found = cli(command, tmp_path / "runs", "--json").json()
    assert [run[key] for run in found["runs"]] == [3.0, None]
    assert "merged has no test score" in found["notes"][-1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", b"file_name,split\n00000.png,test\n"),
        ("metadata.csv", "\ufefffile_name;Split\r\n00000.png;test\r\n".encode("utf-16-le")),
        ("metadata.csv", b'sep=,\nMy pictures\n\nfile_name,"split"\n00000.png,test\n'),
        ("metadata.jsonl", json.dumps({"file_name": "00000.png", "split": "test"}).encode()),
        ("list_eval_partition.txt", b"00000.png 2\n"),
        ("test.txt", b"00000.png\n"),
    ],
)
def test_a_list_of_splits_is_never_ignored_unasked(name, content, tmp_path):
    save_folder(tmp_path, {"images": IMAGES[:20]})
    (tmp_path / "captions.csv").write_text("file_name,text\n00000.png,a banana split\n")
    assert len(Dataset.open(Settings(dataset=str(tmp_path))).train) > 10
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} says which.*::whole"):
        Dataset.open(Settings(dataset=str(tmp_path)))
    assert len(Dataset.open(Settings(dataset=f"{tmp_path}::whole")).train) > 10
    assert len(reopen(Settings(dataset=str(tmp_path)), {"reader_version": 3}).train) == 18


def test_a_subset_is_spread_over_the_classes_except_in_cifar10_and_older_runs(monkeypatch):
    images = Split.of(np.zeros((10_000, 32, 32, 3), np.uint8), np.arange(10_000) // 1000)
    assert np.bincount(subset(images, 50).labels).tolist() == [5] * 10
    assert recorded.subset(images, 50, {"reader_version": 3}).indices.tolist() == [*range(50)]
    monkeypatch.setattr(cifar, "TEST_HASH", images.hash)
    assert subset(images, 50).indices.tolist() == [*range(50)]


def test_a_damaged_record_is_named(run_copy, cli):
    (run_copy / "splits.safetensors").write_bytes(b"nothing")
    cli("evaluate", run_copy).assert_refused("splits.safetensors is damaged")
