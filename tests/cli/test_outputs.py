"""No output replaces an input, a run's own file or another output."""

import os

import pytest

from pixelcnn import config
from pixelcnn.cli import COMMANDS, load_command, paths

NOT_PATHS = {"label", "vary", "sbatch", "baseline", "topology"}
READ_BY_COMMANDS_THAT_WRITE_ONLY_A_RUN = {"config", "resume", *config.RULES}


def arguments_of(command):
    return [action for action in load_command(command)[1]._actions if action.nargs != 0 and not action.choices]


def is_kind(action, kind):
    return isinstance(action.type, type) and issubclass(action.type, kind)


OUTPUTS = [(name, action) for name in COMMANDS for action in arguments_of(name) if is_kind(action, paths.Output)]


def test_every_argument_that_takes_free_text_is_known_to_the_gate():
    untyped = {action.dest for name in COMMANDS for action in arguments_of(name) if action.type in (None, str)}
    assert untyped - NOT_PATHS - READ_BY_COMMANDS_THAT_WRITE_ONLY_A_RUN == set()
    for name, _ in OUTPUTS:
        assert "config" not in {action.dest for action in arguments_of(name)}
    assert len(OUTPUTS) >= 7


# `prepare` writes only into an empty folder, and a folder's files need `--overwrite`, as their tests show.
FILES = [(name, action) for name, action in OUTPUTS if action.type not in (paths.PreparedData, paths.Folder)]


@pytest.mark.parametrize(("command", "output"), FILES, ids=[f"{name} {one.dest}" for name, one in FILES])
def test_no_output_replaces_an_input_or_a_runs_file_through_any_link(command, output, run_copy, cli, tmp_path):
    actions = arguments_of(command)
    suffix = {paths.ModelFile: ".safetensors", paths.Pictures: ".npy", paths.Table: ".md"}.get(
        output.type
    ) or output.type.suffixes[0]
    (tmp_path / "precious").write_text("precious")
    (tmp_path / "other").touch()

    def attempt(target, link, **inputs):
        path = tmp_path / f"out{suffix}"
        link(target, path)
        values = {action.dest: run_copy for action in actions if action.required or not action.option_strings}
        values |= {action.dest: tmp_path / "other" for action in actions if action.type is paths.Tree}
        values |= inputs if command != "detect" or "calibration" in inputs else {"inside": run_copy} | inputs
        values[output.dest] = path
        argv = [
            f"{one.option_strings[0]}={values[one.dest]}" if one.option_strings else values[one.dest]
            for one in actions
            if one.dest in values
        ]
        cli(command, *argv).assert_refused(path.name, "choose another output")
        path.unlink()

    for name in ("metrics.jsonl", "run.json", "checkpoints/12/checksums/metadata"):
        attempt(run_copy / name, os.symlink)
    for source in (action for action in actions if is_kind(action, paths.Input)):
        for link in (os.symlink, os.link):
            attempt(tmp_path / "precious", link, **{source.dest: tmp_path / "precious"})
