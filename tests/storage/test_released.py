"""What each release stored and printed. Its files are never made again: a new release gets an archive beside them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import pixelcnn
from pixelcnn.cli import load_command
from pixelcnn.config import Settings
from pixelcnn.data.dataset import Dataset
from pixelcnn.training import recipe
from tests.support import log_of, released

RELEASED = released("1.0")
OUTPUTS = json.loads((RELEASED / "outputs.json").read_text())
SECOND = released("1.1")
SECOND_OUTPUTS = json.loads((SECOND / "outputs.json").read_text())
THIRD = released("1.2")
THIRD_OUTPUTS = json.loads((THIRD / "outputs.json").read_text())
FOURTH = released("1.3")
FOURTH_OUTPUTS = json.loads((FOURTH / "outputs.json").read_text())
EACH_RELEASE = {"1.0": OUTPUTS, "1.1": SECOND_OUTPUTS, "1.2": THIRD_OUTPUTS, "1.3": FOURTH_OUTPUTS}


def assert_still_has(found, recorded, path=""):
    """Every key is still there. Numbers are equal to rounding, and sentences may be reworded."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in found, f"{path}.{key}"
            assert_still_has(found[key], value, f"{path}.{key}")
    elif isinstance(recorded, list):
        for pair in zip(found, recorded, strict=True):
            assert_still_has(*pair, path)
    elif not path.endswith("explanation"):
        assert found == (pytest.approx(recorded, rel=1e-4) if isinstance(recorded, float) else recorded), path


@pytest.fixture
def sweep(tmp_path):
    """A copy of the released sweep, told where its data now is."""
    root = shutil.copytree(RELEASED / "sweep", tmp_path / "sweep")
    for path in root.glob("*/config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"dataset": f"{RELEASED}/mixed_case.npz"}))
    return root


@pytest.mark.slow
def test_a_run_and_its_model_file_open_score_and_resume(cli, tmp_path):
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


@pytest.mark.slow
def test_a_muon_run_with_two_blocks_and_labels_resumes_on_the_data_that_it_began_with(cli, tmp_path):
    """Its folder has a `val`, which release 1.0 did not read."""
    recorded = json.loads((RELEASED / "labelled.json").read_text())
    run = shutil.copytree(RELEASED / "labelled", tmp_path / "run")
    images = np.stack([Image.open(path) for path in sorted(RELEASED.glob("pets/test/*/*.png"))])[..., None]
    for path in (run, RELEASED / "labelled.safetensors"):
        model = pixelcnn.load(path)
        np.testing.assert_allclose(model.bits_per_dim(images, [0, 0, 1, 1]), recorded["per_image"], rtol=1e-5)
    assert (model.classes, model.sample(2, seed=5).tolist()) == (("cat", "dog"), recorded["samples"])
    result = cli("train", *recorded["flags"], f"--dataset={RELEASED}/pets", f"--workdir={run}", "--num_steps=8")
    assert "Resuming from step 3" in result.err
    assert log_of(run)[-1]["test_bpd"] == pytest.approx(recorded["test_bpd_at_step_8"], rel=1e-4)


def test_a_sweep_is_still_done_and_gives_the_same_report(sweep, cli, tmp_path):
    result = cli("sweep", *OUTPUTS["sweep_flags"], f"--dataset={RELEASED}/mixed_case.npz", f"--workdir={sweep}")
    assert "4 done, 0 to do" in result.err
    assert_still_has(cli("report", sweep, "--json", f"--csv={tmp_path}/a.csv").json(), OUTPUTS["report"])
    assert (tmp_path / "a.csv").read_text().startswith(OUTPUTS["csv_headers"]["report"])


def test_evaluate_gives_the_same_score_on_the_images_that_the_run_held_out(sweep, cli, tmp_path):
    """Its file has an `X_test`, which release 1.0 did not read."""
    result = cli("evaluate", sweep / "precision=fp32,seed=0", "--json", f"--per_image={tmp_path}/a.csv")
    assert_still_has(result.json(), OUTPUTS["evaluate"])
    assert "warning" not in result.err
    assert (tmp_path / "a.csv").read_text().startswith(OUTPUTS["csv_headers"]["evaluate"])


def test_plan_has_its_keys_and_counts(cli):
    found = cli("plan", "--json").json()
    assert found.keys() >= OUTPUTS["plan"].keys()
    assert_still_has(found, {key: OUTPUTS["plan"][key] for key in ("parameters", "steps", "flops_per_image")})


def test_prepared_data_has_its_images_labels_names_and_hashes():
    ours, pets = (Dataset.open(Settings(dataset=str(x))) for x in (SECOND / "prepared", RELEASED / "pets"))
    assert ours.facts | {"prepared": None} == pets.facts
    for found, source in ((ours.train, pets.train), (ours.validation, pets.validation), (ours.test, pets.test)):
        np.testing.assert_equal((found.images(), found.labels), (source.images(), source.labels))
        assert found.name(1) == source.name(1)


MODEL_FILES = {"1.1": ["grey", "colour"], "1.2": ["grey", "colour", "coarse"], "1.3": ["grid", "codes"]}


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), [(x, name) for x in MODEL_FILES for name in MODEL_FILES[x]])
def test_a_model_file_gives_the_same_scores_and_samples(release, name):
    """`grid` is in float16, takes vectors, and has coarse levels, the block grid and attention."""
    model, recorded = pixelcnn.load(released(release) / f"{name}.safetensors"), EACH_RELEASE[release][name]
    labels = np.float32(recorded["labels"]) if "labels" in recorded else None
    assert model.sample(2, seed=5, labels=labels).tolist() == recorded["samples"]
    found = model.bits_per_dim(np.array(recorded["samples"]), labels)
    np.testing.assert_allclose(found, recorded["per_image"], rtol=1e-5)


@pytest.mark.slow
def test_a_relative_run_with_flips_and_crops_resumes_on_its_prepared_data(cli, tmp_path):
    run, recorded = shutil.copytree(SECOND / "run", tmp_path / "run"), SECOND_OUTPUTS["grey"]
    result = cli("train", f"--resume={run}", f"--dataset={SECOND}/prepared", "--num_steps=12")
    assert "Resuming from step 6" in result.err
    assert log_of(run)[-1]["test_bpd"] == pytest.approx(recorded["test_bpd_at_step_12"], rel=1e-4)


@pytest.mark.slow
def test_a_lean_run_resumes_on_its_12_bit_prepared_data(cli, tmp_path):
    run = shutil.copytree(THIRD / "run", tmp_path / "run")
    assert_still_has(cli("status", run, "--json").json()["runs"], [THIRD_OUTPUTS["status"]])
    assert (
        "Resuming from step 6" in cli("train", f"--resume={run}", f"--dataset={THIRD}/prepared", "--num_steps=12").err
    )
    assert log_of(run)[-1]["test_bpd"] == pytest.approx(THIRD_OUTPUTS["grey"]["test_bpd_at_step_12"], rel=1e-4)


@pytest.mark.slow
def test_a_branch_keeps_its_held_out_images_and_cools_down_on_its_prepared_vectors(cli, tmp_path):
    run = shutil.copytree(FOURTH / "run", tmp_path / "run")
    assert_still_has(cli("status", run, "--json").json()["runs"], [FOURTH_OUTPUTS["status"]])
    result = cli("train", f"--resume={run}", f"--dataset={FOURTH}/prepared", "--num_steps=12", "--cooldown_steps=4")
    assert "Resuming from step 6" in result.err
    assert log_of(run)[-1]["test_bpd"] == pytest.approx(FOURTH_OUTPUTS["grid"]["test_bpd_at_step_12"], rel=1e-4)
    assert_still_has(cli("evaluate", run, "--step=6", "--json").json(), FOURTH_OUTPUTS["evaluate"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "model"), [("1.2", THIRD / "colour.safetensors"), ("1.3", "photos-lean")], ids=["1.2", "1.3"]
)
def test_a_calibration_flags_the_same_images(release, model, cli):
    folder, recorded = released(release), EACH_RELEASE[release]["detect"]
    found = cli(
        "detect", model, f"--calibration={folder}/calibration.json", f"--outside={folder}/outside.npy", "--json"
    )
    local = {"local": recorded["scores"]["local"]}  # WebP's sizes may move
    assert_still_has(found.json(), recorded | {"scores": local})


@pytest.mark.parametrize("name", ["colour", "grey", "transparent", "wide", "noise"])
def test_a_compressed_picture_decodes_and_is_still_encoded_alike(name):
    content, image = (THIRD / f"compressed/{name}.pxc").read_bytes(), np.load(THIRD / f"compressed/{name}.npy")
    np.testing.assert_array_equal(pixelcnn.decompress(content), image, strict=True)
    assert pixelcnn.compress(image) == content


@pytest.mark.parametrize("name", ["text", "palette"])
def test_a_compressed_file_comes_back_with_its_palette_text_and_time(name, cli, tmp_path):
    assert cli("decompress", FOURTH / f"compressed/{name}.pxc", tmp_path / "a.png").status == 0
    with Image.open(tmp_path / "a.png") as found, Image.open(FOURTH / f"compressed/{name}.png") as source:
        np.testing.assert_array_equal(np.asarray(found), np.asarray(source), strict=True)
        assert (found.getpalette(), found.text) == (source.getpalette(), {"Title": "A cat"})
    assert (tmp_path / "a.png").stat().st_mtime == 1_700_000_000


def test_detect_has_its_keys_and_columns(unbroken, cli, tmp_path):
    sets = f"--inside={RELEASED}/data.npz", f"--outside={RELEASED}/data.npz"
    found = cli("detect", unbroken, *sets, "--json", f"--csv={tmp_path}/a.csv").json()
    assert found.keys() >= set(SECOND_OUTPUTS["detect"]["keys"])
    header = (tmp_path / "a.csv").read_text().splitlines()[0]
    assert set(header.split(",")) >= set(SECOND_OUTPUTS["detect"]["csv_header"].split(","))


PRESETS = [(release, name) for release in EACH_RELEASE for name in EACH_RELEASE[release]["presets"]]
CHANGED_PRESETS = [("1.2", "lean_gpu")]  # CHANGELOG.md has each


def released_preset(release, name):
    presets = EACH_RELEASE[release]["presets"]
    return presets["default"]["settings"] | presets[name]["settings"], presets[name]["folder"]


@pytest.mark.parametrize(("release", "name"), [one for one in PRESETS if one not in CHANGED_PRESETS])
def test_a_preset_keeps_its_settings_and_its_folder(release, name):
    found, (settings, folder) = Settings.of(recipe.read_config(name)), released_preset(release, name)
    assert found.to_dict().items() >= settings.items()
    assert found.default_workdir() == folder


@pytest.mark.parametrize(("release", "name"), CHANGED_PRESETS)
def test_a_changed_preset_leaves_the_earlier_folder_to_the_earlier_settings(release, name):
    settings, folder = released_preset(release, name)
    assert Settings.of(recipe.read_config(name)).default_workdir() != folder
    assert Settings.of(settings).default_workdir() == folder


@pytest.mark.parametrize(("release", "name"), [(x, name) for x in EACH_RELEASE for name in EACH_RELEASE[x]["flags"]])
def test_a_command_keeps_its_documented_flags(release, name):
    flags = {flag for flag in EACH_RELEASE[release]["flags"][name].split() if not flag.startswith("--noconfig.")}
    assert load_command(name)[1]._option_string_actions.keys() >= flags
