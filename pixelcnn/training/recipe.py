"""A run's settings, from a preset, a config or an earlier run, and from those that are given one by one."""

import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pixelcnn
from pixelcnn import config, registry
from pixelcnn.config import ConfigDict, Settings
from pixelcnn.errors import UserError, brief

if TYPE_CHECKING:
    from pixelcnn.storage.run_directory import RunDirectory

Config: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | ConfigDict


def presets() -> dict[str, Path]:
    package = Path(pixelcnn.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def read_config(name: str) -> dict[str, Any]:
    """Reads a JSON file, or runs a Python one. `quick` and `configs/quick.py` find the preset from any folder."""
    if name.lower().endswith(".json"):
        from pixelcnn import files
        from pixelcnn.storage.records import checked_settings

        values = checked_settings(files.read_json(files.absolute(name)), name).to_dict()
        return {key: value for key, value in values.items() if key not in config.CLUSTER}
    path = Path(name).expanduser()
    if not path.is_file():
        preset = name.removeprefix("configs/").removesuffix(".py")
        if preset not in presets():
            raise UserError(f"config {name!r} is neither a file nor a preset ({', '.join(presets())})")
        path = presets()[preset]
    try:
        namespace = runpy.run_path(str(path))
        if "get_config" not in namespace:
            raise UserError("it defines no get_config()")
        return {key: config.check(key, value) for key, value in namespace["get_config"]().items()}
    except Exception as error:  # the user's own code
        raise UserError(f"config {path}: {brief(error)}") from error


def resolve(
    base: Config | None,
    given: Mapping[str, Any],
    resume: str | os.PathLike[str] | None = None,
    staged: Path | None = None,
) -> Settings:
    """`given` wins over the model of `init_from`, which wins over the config, for the network's shape.

    `resume` with a given `parent_step` describes a branch. A run that has begun keeps each setting that may change,
    unless it is given again, or the config departs from its default. `staged` is a data file that the run will keep.
    """
    from pixelcnn import files
    from pixelcnn.data.opening import is_path, require_unambiguous
    from pixelcnn.storage.models import continues_from, describe, lasting_name
    from pixelcnn.storage.run_directory import RunDirectory
    from pixelcnn.training import fine_tuning

    given = {name: config.check(name, value) for name, value in given.items()}
    for name in config.DATASETS:
        require_unambiguous(given.get(name) or ".")
    values = _values_of(base) if resume is None else _values_to_resume(resume, base, given)
    # A Python config has every setting, so it chooses only those in which it departs from the defaults.
    is_listed = isinstance(base, Mapping) or str(base).lower().endswith(".json")
    chosen = {name for name, x in values.items() if resume is None and (is_listed or x != getattr(Settings, name))}
    chosen |= given.keys()
    chosen |= {"num_steps"} if "num_epochs" in chosen else set()
    if "num_epochs" in given:
        values["num_steps"] = None  # a preset's length in steps would silently win over the flag
    if "init_from" in given and resume is None:
        values["parent_step"] = None  # a config's step is that of its own model
    values |= given
    if staged:
        if files.is_remote(folder := values.get("workdir") or "runs"):
            raise UserError("arrays are kept in the run directory and must be local: save them, and pass that path")
        values["dataset"] = str(files.absolute(folder) / staged.name)
    if (parent := values.get("init_from")) and not values.get("branch_from"):
        workdir = values.get("workdir")
        inherited = describe(workdir if workdir and continues_from(RunDirectory(workdir), parent) else parent).settings
        values |= {name: getattr(inherited, name) for name in config.ARCHITECTURE if name not in given}
        values["init_from"] = lasting_name(parent)
    if values.get("n_codes") and resume is None:
        values |= _for_codes(values, given, _is_preset(base))
    settings = Settings.of(values)
    for kind, name in settings.parts().items():
        registry.require(kind, name)
    # So that the run can be evaluated and resumed from any folder.
    paths = ["data_dir", "branch_from", *(name for name, x in settings.datasets().items() if is_path(x))]
    settings = settings.replace(**{name: str(files.absolute(x)) for name in paths if (x := getattr(settings, name))})
    run = RunDirectory(settings.workdir or settings.default_workdir())
    if settings.init_from and not settings.branch_from and resume is None:
        if _is_preset(base):
            chosen -= fine_tuning.NAMES - given.keys() - ({"num_steps"} if "num_epochs" in given else set())
        settings = _as_a_fine_tune(settings, chosen, run, str(staged or settings.dataset))
        run = RunDirectory(settings.workdir or settings.default_workdir())
    if run.exists() and run.has_progress():
        return _with_stored_values(settings, chosen, run)
    # The decay may be left from a config's own schedule, which a flag overrules now, or did in a stored run.
    is_stored = resume is not None or str(base).endswith("config.json")
    is_left_over = "lr_decay" not in given and ("schedule" in given or is_stored)
    (settings.replace(lr_decay=1.0) if is_left_over else settings).require_effect()
    return settings


def _with_stored_values(settings: Settings, chosen: set[str], run: "RunDirectory") -> Settings:
    """A run that has begun keeps each free setting that the user does not give again."""
    run.record()  # first, since a newer format may have settings that are unknown here
    kept = {name for name, rule in config.RULES.items() if not rule.defines_run} - chosen - {"workdir", *config.CLUSTER}
    return settings.replace(**{name: x for name, x in run.settings().to_dict().items() if name in kept})


def _for_codes(values: Mapping[str, Any], given: Mapping[str, Any], is_preset: bool) -> dict[str, Any]:
    """The softmax takes the place of the default mixture, and of a preset's."""
    if given.get("distribution") == Settings.distribution:
        raise UserError(f"distribution={Settings.distribution} has no meaning with n_codes: leave it out")
    is_mixture = values.get("distribution", Settings.distribution) == Settings.distribution
    components = {"n_logistic_mix": Settings.n_logistic_mix} if is_preset and "n_logistic_mix" not in given else {}
    return components | ({"distribution": "softmax"} if is_mixture else {})


def _as_a_fine_tune(settings: Settings, chosen: set[str], run: "RunDirectory", dataset: str) -> Settings:
    """One that has begun keeps its values of the settings that the user leaves open."""
    from pixelcnn.storage.models import describe
    from pixelcnn.training import fine_tuning

    if not (unchosen := (fine_tuning.NAMES | fine_tuning.SIZES) - chosen):
        return settings
    if run.exists() and run.has_progress():
        begun = describe(run.path).settings
        return settings.replace(**{name: getattr(begun, name) for name in unchosen})
    adapted = fine_tuning.adapted(settings.replace(dataset=dataset), chosen, describe(str(settings.init_from)))
    return adapted.replace(dataset=settings.dataset)


def _is_preset(base: Config | None) -> bool:
    if not isinstance(base, str | os.PathLike):
        return False
    path = Path(base).expanduser()
    return path.resolve() in map(Path.resolve, presets().values()) if path.is_file() else path.suffix != ".json"


def _values_of(base: Config | None) -> dict[str, Any]:
    if isinstance(base, str | os.PathLike):
        return read_config(os.fspath(base)) if base else {}
    if base is not None and not isinstance(base, Mapping | ConfigDict):
        raise UserError(f"config must be a preset's name, a path or a mapping, not {type(base).__name__}")
    return {name: config.check(name, value) for name, value in (base or {}).items()}


def _values_to_resume(path: str | os.PathLike[str], base: Config | None, given: Mapping[str, Any]) -> dict[str, Any]:
    from pixelcnn.storage.run_directory import RunDirectory

    run = RunDirectory(path)
    if base is not None:
        raise UserError("resume takes the run's own settings, so it does not go with a config")
    if not os.fspath(path) or not run.exists():
        raise UserError(f"cannot resume {path}: it is not a run directory, which has config.json and run.json")
    is_elsewhere = "workdir" in given and str(RunDirectory(given["workdir"] or ".")) != str(run)
    is_branch = given.get("parent_step") is not None
    if is_elsewhere and not is_branch:
        raise UserError(
            f"resume continues {path} in place; for a branch of it, add --step=N, "
            f"and for a new run like it, use --config={run.config_file}"
        )
    if is_branch and not is_elsewhere:
        raise UserError(f"step starts a branch of {path}, which needs a folder of its own: add --workdir=NEW")
    run.record()  # first, since a newer format may have settings that are unknown here
    return (
        run.settings().to_dict() | dict.fromkeys(config.CLUSTER) | {"branch_from" if is_branch else "workdir": str(run)}
    )
