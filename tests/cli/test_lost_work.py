"""Commands as people mistype them. Each is refused, quickly, and nothing is lost."""

import resource
import shutil
import zipfile

import numpy as np
import pytest

from tests.support import change_json, finish, log_of, save_folder, saved_steps, smooth_images, start


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("evaluate m.safetensors --dataset=v.npy --per_image=m.safetensors --per_pixel=v.npy", "m.safetensors"),
        ("evaluate run --dataset=v.npy --per_pixel=./p/../v.npy", "read and written"),
        ("evaluate run --per_pixel=own.npy", "an input"),
        ("evaluate run --per_image=out --per_pixel=./out", "same file"),
        ("evaluate run --per_pixel=x.png", ".npy"),
        ("evaluate run --dataset=v.npy --dataset=p", "one value"),
        ("export m.safetensors m.safetensors", "read and written"),
        ("report run --csv=run/metrics.jsonl", "files of the run"),
        ("sample run --complete=p --keep_rows=2 --output=p", "read and written"),
        ("sample run --complete=p --keep_rows=2 --output=p/all", "part of that data"),
        ("sample run --complete=p --keep_rows=2 --output=p/all/00001.png", "an input"),
        ("sample run --output=run/samples/12.png", "files of the run"),
        ("train --config=quick --num_steps=1 --workdir=run/checkpoints/20", "files of the run"),
    ],
)
def test_a_command_that_would_lose_or_mislabel_a_file_is_refused(command, words, run_copy, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("v.npy", "own.npy"):
        np.save(name, smooth_images(11))
    save_folder(tmp_path / "p", {"all": smooth_images(5)})
    cli("export", run_copy, "m.safetensors")
    change_json(run_copy / "config.json", lambda config: config | {"dataset": f"{tmp_path}/own.npy"})
    before = contents(tmp_path)
    cli(*command.split()).assert_refused(words)
    assert contents(tmp_path) == before


def test_an_earlier_output_is_written_again_even_beside_the_inputs(run_copy, cli, tmp_path):
    folder = save_folder(tmp_path / "p", {"": smooth_images(11)})
    for _ in range(2):
        assert cli("evaluate", run_copy, f"--dataset={folder}", f"--per_image={folder}/scores.csv").status == 0
        assert cli("report", run_copy, f"--csv={run_copy}/report.csv").status == 0


def test_a_folder_that_is_not_a_run_is_not_adopted(tiny, cli, tmp_path):
    (tmp_path / "checkpoints/other.orbax-checkpoint-tmp").mkdir(parents=True)
    cli("train", *tiny, f"--workdir={tmp_path}").assert_refused("checkpoints", "not a run")
    assert [path.name for path in tmp_path.rglob("*")] == ["checkpoints", "other.orbax-checkpoint-tmp"]


@pytest.mark.parametrize("workdir", ["", "cats"])
def test_a_run_is_not_started_among_its_pictures(workdir, tiny, cli, tmp_path):
    save_folder(tmp_path, {"cats": smooth_images(10), "dogs": smooth_images(10, seed=1)})
    before = contents(tmp_path)
    cli("train", *tiny, f"--dataset={tmp_path}", f"--workdir={tmp_path}/{workdir}").assert_refused(
        "mixed with the data"
    )
    assert contents(tmp_path) == before


def test_a_run_in_a_new_folder_inside_its_data_never_becomes_data(tiny, cli, tmp_path):
    data = save_folder(tmp_path / "data", {"": smooth_images(20)})
    flags = *tiny, f"--dataset={data}", f"--workdir={data}/runs/a"
    assert cli("train", *flags, "--num_steps=1").status == 0
    save_folder(data / "runs/a", {"samples": smooth_images(1)})
    assert "Resuming from step 1" in cli("train", *flags, "--num_steps=2").err


def test_a_run_deletes_only_what_it_wrote(run_copy, tiny, cli):
    foreign = ["other.orbax-checkpoint-tmp", "best_3", "007", "2-copy"]
    for name in [*foreign, "13.orbax-checkpoint-tmp"]:
        shutil.copytree(run_copy / "checkpoints/4", run_copy / "checkpoints" / name)
    assert cli("train", *tiny, f"--workdir={run_copy}", "--num_steps=16", "--keep_checkpoints=2").status == 0
    assert {path.name for path in (run_copy / "checkpoints").iterdir()} == {*foreign, "12", "16"}


def test_a_runs_config_json_is_read_as_settings(unbroken, cli, tmp_path):
    assert cli("train", f"--config={unbroken}/config.json", f"--workdir={tmp_path}").status == 0
    assert (log_of(tmp_path), saved_steps(tmp_path)) == (log_of(unbroken), [4, 8, 12])
    cli("train", f"--config={unbroken}/run.json").assert_refused("run.json", "unknown setting")


def test_a_repeated_setting_says_which_value_it_uses(cli):
    result = cli("train", "--dataset=a.npy", "--dataset=b.npy")
    assert "using b.npy, and not a.npy" in result.err


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("sample {run} --complete=small.npy --keep_rows=2 --count=2000000000 --output=x.npy", "count"),
        ("evaluate {run} --dataset=large.npz", "too short"),
        ("evaluate {run} --dataset=large.npy", "megapixels"),
        ("evaluate large.bin", "not a whole model file"),
        ("import large.bin x.safetensors", "not a checkpoint"),
    ],
)
@pytest.mark.slow
def test_a_limit_is_checked_before_anything_large_is_read(command, words, unbroken, tmp_path):
    np.save(tmp_path / "small.npy", smooth_images(2))
    with (tmp_path / "large.bin").open("wb") as file:
        file.write(b"text")
        file.truncate(2**32)
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        with archive.open("image.npy", "w") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (10, 11000, 11000, 3)}
            np.lib.format.write_array_header_1_0(file, header)
        archive.getinfo("image.npy").file_size = 2**32 - 2  # only the header is ever read

    with (tmp_path / "large.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.truncate(2**32)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    finish(start(*command.format(run=unbroken).split(), cwd=tmp_path, preexec_fn=cap)).assert_refused(words)
