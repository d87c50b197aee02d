import collections
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import pixelcnn
from tests.support import ROOT, log_of

RELEASED = ROOT / "tests/storage/released/1"


@pytest.fixture
def exported(unbroken, cli, tmp_path):
    assert cli("export", unbroken, tmp_path / "model.safetensors").status == 0
    return tmp_path / "model.safetensors"


def edit(path, change):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    change(tensors, metadata)
    safetensors.numpy.save_file(tensors, path, metadata)


def test_a_model_file_scores_as_its_run_did_and_can_be_fine_tuned(exported, unbroken, tiny, cli, tmp_path):
    found = cli("evaluate", exported, "--json").json()
    assert (found["bpd"], found["step"], found["weights"]) == (log_of(unbroken)[-1]["test_bpd"], 12, "ema")
    flags = f"--init_from={exported}", "--num_steps=1", "--learning_rate=0", f"--workdir={tmp_path}/tuned"
    assert cli("train", *tiny, *flags).status == 0
    assert log_of(tmp_path / "tuned")[-1]["test_bpd"] == found["bpd"]
    cli("evaluate", exported, "--weights=raw").assert_refused("no raw weights")


GAIN = "ema/left/decoder_0/conv1/gain"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors, _: tensors.pop(GAIN), "lacks the parameter left/decoder_0/conv1/gain"),
        (lambda tensors, _: tensors.update({"ema/spare": tensors[GAIN]}), "spare"),
        (lambda tensors, _: tensors.update({GAIN: tensors[GAIN][:1]}), "left/decoder_0/conv1/gain"),
        (lambda tensors, _: tensors.update({GAIN: tensors[GAIN] * 2}), "checksum"),
        (lambda _, metadata: metadata.update(step="13"), "checksum"),
        (lambda _, metadata: metadata.update(format_version="2"), "format version 2"),
        (lambda _, metadata: metadata.update(format="pt"), "not a pixelcnn model"),
    ],
)
def test_a_changed_model_file_is_refused_by_name(change, words, exported, cli):
    edit(exported, change)
    cli("evaluate", exported).assert_refused(words)


def test_what_is_not_a_model_is_refused(exported, run_copy, tiny, cli, tmp_path):
    os.truncate(exported, 30_000)
    cli("evaluate", exported).assert_refused("not a whole model file")
    cli("evaluate", tmp_path).assert_refused("not a run directory")
    cli("evaluate", tmp_path / "nothing").assert_refused("does not exist")
    cli("evaluate", run_copy, "--step=5").assert_refused("4, 8, 12")
    config = json.loads((run_copy / "config.json").read_text())
    (run_copy / "config.json").write_text(json.dumps(config | {"n_resnet": 2}))
    cli("evaluate", run_copy).assert_refused("lacks the parameter above/decoder_2")
    shutil.rmtree(run_copy / "checkpoints")
    cli("evaluate", run_copy).assert_refused("no checkpoint")
    (run_copy / "run.json").write_text('{"format_version": 2}')
    for command in (["evaluate", run_copy], ["report", run_copy], ["train", *tiny, f"--workdir={run_copy}"]):
        cli(*command).assert_refused("format version 2")


def test_an_imported_pickle_cannot_run_code(cli, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = pickle.dumps(collections.OrderedDict(x=Trap()), protocol=2)
    (tmp_path / "old.pth").write_bytes(content)
    with zipfile.ZipFile(tmp_path / "new.pth", "w") as archive:
        archive.writestr("archive/data.pkl", content)
    for name in ("old.pth", "new.pth"):
        cli("import", tmp_path / name, tmp_path / "out.safetensors").assert_refused("mkdir", "not allowed")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name",
    [
        "openai/params_cifar.ckpt.index",
        "openai/params_cifar.ckpt.data-00000-of-00001",
        "pytorch/pcnn.pth",
        "pytorch/pcnn_dataparallel_legacy.pth",
        "flax-example/checkpoint_19",
    ],
)
def test_a_cut_checkpoint_is_refused(name, shared, cli, tmp_path):
    source = shared / "reference" / name
    for path in source.parent.iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    for size in (source.stat().st_size - 1, source.stat().st_size // 2, 30, 0):
        os.truncate(tmp_path / source.name, size)
        cli("import", tmp_path / source.name, tmp_path / "out.safetensors").assert_refused(source.name)
    cli("import", tmp_path / "weights.npz", tmp_path / "out.safetensors").assert_refused("weights.npz")
    assert not (tmp_path / "out.safetensors").exists()


def test_what_release_1_stored_still_opens_scores_and_resumes(cli, tmp_path):
    """These files are never to be made again. A new format gets a folder of its own beside them."""
    recorded = json.loads((RELEASED / "scores.json").read_text())
    run = shutil.copytree(RELEASED / "run", tmp_path / "run")
    for path in (run, RELEASED / "model.safetensors"):
        found = pixelcnn.load(path).bits_per_dim(np.load(RELEASED / "data.npz")["x_test"])
        np.testing.assert_allclose(found, recorded["per_image"], rtol=1e-5)
    flags = f"--dataset={RELEASED}/data.npz", f"--workdir={run}", "--num_steps=12"
    result = cli("train", *recorded["flags"], *flags)
    assert "Resuming from step 6" in result.err
    assert log_of(run)[-1]["test_bpd"] == pytest.approx(recorded["test_bpd_at_step_12"], rel=1e-4)
    assert cli("report", run, "--json").json()["groups"][0]["n"] == 1
