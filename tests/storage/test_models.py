import collections
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from etils import epath

from pixelcnn.storage import model_file
from tests.storage import tensorflow_v1
from tests.support import change_json, log_of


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


def test_half_stores_each_weight_as_the_nearest_float16(exported, cli, tmp_path):
    half, again = tmp_path / "half.safetensors", tmp_path / "again.safetensors"
    assert cli("export", exported, half, "--half").status == cli("export", half, again).status == 0
    files = map(safetensors.numpy.load_file, (exported, half, again))
    whole, halved, widened = ({name: x for name, x in file.items() if name.startswith("ema/")} for file in files)
    assert {x.dtype.name for x in halved.values()} == {"float16"}
    assert {x.dtype.name for x in widened.values()} == {"float32"}
    for name, x in whole.items():
        np.testing.assert_array_equal(widened[name], x.astype(np.float16))
    scores = [cli("evaluate", path, "--json").json()["bpd"] for path in (exported, half, again)]
    assert scores[1] == scores[2] == pytest.approx(scores[0], abs=0.01)


def test_half_refuses_a_weight_that_float16_cannot_hold(exported, cli, tmp_path):
    model = model_file.read(epath.Path(exported))
    model.weights["ema"]["left/decoder_0/conv1/gain"] = np.full(4, 70_000, np.float32)
    model_file.write(exported, model)
    cli("export", exported, tmp_path / "half.safetensors", "--half").assert_refused(GAIN, "float16")
    assert not (tmp_path / "half.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors, _: tensors.pop(GAIN), "lacks the parameter left/decoder_0/conv1/gain"),
        (lambda tensors, _: tensors.update({"ema/spare": tensors[GAIN]}), "spare"),
        (lambda tensors, _: tensors.update({GAIN: tensors[GAIN][:1]}), "left/decoder_0/conv1/gain"),
        (lambda tensors, _: tensors.update({GAIN: tensors[GAIN] * 2}), "checksum"),
        (lambda _, metadata: metadata.update(step="13"), "checksum"),
        (lambda _, metadata: metadata.update(format_version="3"), "format version 3"),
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


def test_a_model_file_names_no_folder_or_address_of_its_author(run_copy, tiny_data, cli, tmp_path):
    private = {"coordinator": "10.1.2.3:99", "num_processes": 2, "process_id": 0, "data_dir": "/home/secret/tfds"}
    private |= {"init_from": "/home/secret/parent.safetensors", "workdir": "gs://secret/run"}
    change_json(run_copy / "config.json", lambda config: config | private)
    assert cli("export", run_copy, tmp_path / "m.safetensors").status == 0
    content = (tmp_path / "m.safetensors").read_bytes()
    assert [word for word in ("secret", "10.1.2.3", str(tiny_data.parent)) if word.encode() in content] == []


RECORD_FAULTS = {
    "null data": lambda record: record | {"data": None},
    "no data": lambda record: {key: x for key, x in record.items() if key != "data"},
    "no hash": lambda record: record | {"data": {"image_shape": [8, 8, 3], "classes": []}},
    "short shape": lambda record: record | {"data": record["data"] | {"image_shape": [8]}},
    "devices": lambda record: record | {"devices": []},
    "earlier": lambda record: record | {"earlier": [3]},
    "kept_every": lambda record: record | {"kept_every": [0]},
    "steps": lambda record: record | {"steps": "12"},
}


@pytest.mark.parametrize("fault", RECORD_FAULTS)
def test_a_record_of_the_wrong_form_is_refused_by_every_command(fault, run_copy, tiny, cli):
    change_json(run_copy / "run.json", RECORD_FAULTS[fault])
    for command in (["evaluate", run_copy], ["report", run_copy], ["train", *tiny, f"--workdir={run_copy}"]):
        cli(*command).assert_refused("run.json")


def test_a_model_files_record_and_a_logs_lines_are_checked_too(exported, run_copy, cli):
    edit(exported, lambda _, metadata: metadata.update(provenance='{"data": null}'))
    cli("evaluate", exported).assert_refused("model.safetensors", "data")
    log = run_copy / "metrics.jsonl"
    log.write_text('{"step": 1, "test_bpd": "low"}\n' + log.read_text())
    cli("report", run_copy).assert_refused("line 1", "test_bpd")


def test_tensorflows_v1_container_holds_the_same_model_as_its_v2(shared, cli, tmp_path):
    folder = shared / "reference/openai-conditional"
    content = tensorflow_v1.checkpoint(np.load(folder / "weights.npz"))
    (tmp_path / "params_cifar.ckpt").write_bytes(content)
    for name, source in (("v1", tmp_path), ("v2", folder)):
        assert cli("import", source / "params_cifar.ckpt", tmp_path / f"{name}.safetensors").status == 0
    np.testing.assert_equal(*(safetensors.numpy.load_file(tmp_path / f"{name}.safetensors") for name in ("v1", "v2")))
    for damaged in (content[:-1], content[:99_999] + bytes([content[99_999] ^ 1]) + content[100_000:]):
        (tmp_path / "params_cifar.ckpt").write_bytes(damaged)
        cli("import", tmp_path / "params_cifar.ckpt", tmp_path / "v1.safetensors").assert_refused("params_cifar.ckpt")
