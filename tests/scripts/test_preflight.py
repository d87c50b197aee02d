"""What `scripts/tpu.py` refuses before it rents a pod."""

import json
import runpy

import pytest

from pixelcnn import UserError
from pixelcnn.training import recipe
from tests.support import ROOT

check = runpy.run_path(str(ROOT / "scripts/preflight.py"))["check"]
BUCKET = {
    "gs://b": "listing",
    "gs://b/data.npz": "listing",
    "gs://b/begun": "listing",
    "gs://b/begun/checkpoints/": "listing",
    "gs://b/begun/config.json": json.dumps({"batch_size": 24, "seed": 5}),
    "gs://b/cooled/checkpoints/": "listing",
    "gs://b/cooled/config.json": json.dumps({"schedule": "constant", "cooldown_steps": 4}),
}


def checked(flags, devices=16):
    return check(flags.split(), devices, ["/mnt/shared"], lambda verb, url: BUCKET.get(url))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--bach_size=32", "did you mean --batch_size"),
        ("--precision=half", "precision must be one of"),
        ("--batch_size=40", "among 16 devices"),
        ("--config=tpu_pdo", "neither a file nor a preset"),
        ("--coarse_levels=1", "coarse_levels"),
        ("--optimizer=adma", "adma"),
        ("--schedule=cosine --lr_decay=0.9", "no effect"),
        ("--dataset=/home/me/faces/", "gcloud storage cp --recursive /home/me/faces gs://b/inputs/`.*inputs/faces;"),
        ("--test_dataset=./a.npz::x", "--test_dataset=gs://b/inputs/a.npz::x"),
        ("--dataset=mnist", "pixelcnn prepare mnist mnist-prepared && gcloud"),
        ("--dataset=gs://b/dat.npz", "does not exist"),
        (f"--init_from={ROOT}/tests --batch_size=16", "gcloud storage cp"),
        ("--init_from=absent.safetensors --batch_size=16", "absent.safetensors"),
        ("--init_from=cifar10-small", "give --batch_size"),
        ("--init_from=cifar10-small --batch_size=16 --n_feature=7", "n_feature=7, but cifar10-small has"),
    ],
)
def test_a_mistake_is_found_on_this_computer(flags, words):
    with pytest.raises(UserError, match=words):
        checked(f"--workdir=gs://b/run {flags}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "give --workdir=gs://"),
        ("--workdir=runs/a", "--mount"),
        ("--workdir=gs://c/run", "gs://c does not exist"),
        ("--resume=gs://b/begun", "batch_size=24 cannot be shared"),
        ("--workdir=gs://b/begun --seed=5", "holds a run with batch_size=24"),
    ],
)
def test_the_run_directory_is_checked(flags, words):
    with pytest.raises(UserError, match=words):
        checked(flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--workdir=gs://b/run --dataset=gs://b/data.npz::nchw --clip_norm=None --flip=True",
        "--workdir=/mnt/shared/run --dataset=/mnt/shared/faces --data_dir=/tmp/tfds",
        "--workdir=gs://b/run --init_from=cifar10-lean --batch_size=16",
        "--workdir=gs://b/begun --seed=5 --batch_size=24 --num_steps=9",
        "--workdir=gs://b/cooled --schedule=constant --cooldown_steps=4",
        "--resume=gs://b/begun",
        "--workdir=gs://b/branch --parent_step=4 --learning_rate=0.0001 --resume=gs://b/begun",
        *(f"--workdir=gs://b/run --config={name}" for name in recipe.presets()),
    ],
)
def test_what_a_pod_can_do_is_passed_on_as_it_is(flags):
    launch = checked(flags, devices=2)
    assert (launch.flags, launch.inputs) == (flags.split(), {})
