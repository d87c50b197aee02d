"""Every setting, once: its default, its meaning, its range, and whether it defines a run."""

import dataclasses
import difflib
import hashlib
import json
import math
import numbers
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Final

from ml_collections import ConfigDict

from pixelcnn import registry
from pixelcnn.errors import UserError

ARITHMETICS = ("fp32", "bf16x3", "tf32", "bf16", "mixed")
PRECISIONS = (*ARITHMETICS, "default", "high")
SAMPLERS = ("cached", "plain")
NETWORK = (
    "n_resnet",
    "n_feature",
    "n_logistic_mix",
    "variant",
    "distribution",
    "shortcuts",
    "n_resolutions",
    "extra_layer",
    "prediction",
    "coarse_levels",
    "block_grid",
    "attention_layers",
    "n_bits",
    "n_codes",
)
ARCHITECTURE = ("network", *NETWORK, "class_conditional")
"""The settings that weights cannot be used without."""
ARITHMETIC_TRAITS = frozenset({"precision", "devices", "microbatch_size", "deterministic"})
"""What changes a run only by rounding. A difference in anything else is a choice of model or recipe."""
DATASETS = ("dataset", "validation_dataset", "test_dataset")
PATHS = (*DATASETS, "data_dir", "workdir", "init_from", "branch_from")
"""The settings that may name the same thing differently on another machine."""
CLUSTER = ("coordinator", "num_processes", "process_id")
"""The settings that describe one launch of one host."""

NOT_FOR_CODES = ("n_logistic_mix", "prediction", "n_bits", "flip", "image_size")
"""The settings that take a value for a brightness, or a grid of them for a picture."""

MAX_IMAGE_SIDE = 512  # of what is trained on or drawn
MAX_PIXELS = 100_000_000  # of what is scored or cropped
MAX_SAMPLE_BYTES = 2**33
MAX_INT = 2**31 - 1  # steps and seeds are 32-bit on the device
AS_TRAINED: Final = "as trained"  # in place of an image size: the one in the model's own settings
BEST: Final = "best"  # in place of a step: the one with the lowest validation score
PUBLISHED_BPD = 2.92
PHOTOS_MODEL = "photos-lean"  # what compresses, unless another model is named


@dataclasses.dataclass(frozen=True)
class Rule:
    """What is known about one setting besides its name, type and default."""

    meaning: str
    defines_run: bool = False
    low: float = -math.inf
    high: float = math.inf
    below: float = math.inf
    choices: tuple[str, ...] = ()


def _defining(default: Any, meaning: str, **limits: Any) -> Any:
    """A setting that the trained weights depend on, which a resumed run cannot change."""
    return dataclasses.field(default=default, metadata={"rule": Rule(meaning, True, **limits)})


def _free(default: Any, meaning: str, **limits: Any) -> Any:
    return dataclasses.field(default=default, metadata={"rule": Rule(meaning, False, **limits)})


@dataclasses.dataclass(frozen=True)
class Settings:
    """A checked set of settings. Build one with `Settings.of`."""

    network: str = _defining("unet", "the architecture")
    n_resnet: int = _defining(5, "residual blocks in each stage", low=1, high=64)
    n_feature: int = _defining(160, "channels in each stream", low=1, high=4096)
    n_logistic_mix: int = _defining(10, "components in each pixel's mixture", low=1, high=1024)
    dropout_rate: float = _defining(0.5, "dropout inside the blocks", low=0, below=1)
    variant: str = _defining("paper", "whose network and initialisation", choices=("paper", "flax_example"))
    distribution: str = _defining("logistic_mixture", "each pixel's output distribution")
    shortcuts: bool = _defining(True, "the U-Net's long connections")
    n_resolutions: int = _defining(3, "levels of the U-Net; 1 has no down-sampling", low=1, high=5)
    extra_layer: str | None = _defining(None, "a registered layer to add at the coarsest resolution")
    prediction: str = _defining(
        "direct", "see and predict pixels as they are, or relative to their neighbours", choices=("direct", "relative")
    )
    coarse_levels: int = _defining(
        0, "further resolutions in the lean network, each half the size of the last", low=0, high=3
    )
    block_grid: bool = _defining(False, "the lean network infers the block grid of the JPEG that an image once was")
    attention_layers: int = _defining(0, "the lean network's layers of attention over earlier pixels", low=0, high=32)
    n_bits: int = _defining(8, "bits of each colour; deeper data loses its low bits", low=1, high=16)
    n_codes: int | None = _defining(None, "the values are codes from 0 to N-1, with no order", low=2, high=2**14)
    class_conditional: bool = _defining(False, "give the model each image's label: a class, or a vector")
    precision: str = _defining("fp32", "the convolutions' arithmetic", choices=(*PRECISIONS, "highest"))

    optimizer: str = _defining("adam", "the optax optimiser")
    learning_rate: float = _defining(0.001, "the peak learning rate", low=0, high=1e30)
    schedule: str = _defining(
        "exponential",
        "decay by lr_decay, to zero at the last step, or not at all",
        choices=("exponential", "cosine", "linear", "constant"),
    )
    lr_decay: float = _defining(0.999995, "the exponential schedule's factor each step", low=1e-6, high=1)
    warmup_steps: int = _defining(0, "steps over which the learning rate rises", low=0)
    cooldown_steps: int = _free(0, "last steps, over which the learning rate falls linearly to zero", low=0)
    beta1: float = _defining(0.95, "decay of the gradient's running mean", low=0, below=1)
    beta2: float = _defining(0.9995, "decay of its running square", low=0, below=1)
    epsilon: float = _defining(1e-8, "Adam's epsilon outside the root", low=0)
    epsilon_root: float = _defining(0.0, "Adam's epsilon inside the root", low=0)
    weight_decay: float = _defining(0.0, "each step shrinks the kernels by this times the learning rate", low=0)
    clip_norm: float | None = _defining(None, "clip the gradient to this norm", low=1e-12)
    polyak_decay: float = _defining(0.9995, "the EMA's decay, at most (1+t)/(10+t) at step t", low=0, high=1)

    batch_size: int = _defining(320, "images in a step, over all devices and hosts", low=1)
    init_batch_size: int = _defining(16, "images for data-dependent initialisation", low=1)
    microbatch_size: int | None = _free(None, "most images on a device at once; unset: what fits", low=1)
    num_epochs: int = _free(1800, "length of the run", low=1)
    num_steps: int | None = _free(None, "length in steps, which wins over num_epochs", low=1)
    seed: int = _defining(0, "drives initialisation, data order, dropout, flips and crops", low=0)
    init_from: str | None = _defining(None, "a run directory, model file or packaged model to fine-tune")
    branch_from: str | None = _defining(None, "a run to go on from, with its optimiser's state and place in the data")
    parent_step: int | None = _defining(None, "the checkpoint of branch_from, or else of init_from", low=0)

    dataset: str = _defining("cifar10", "cifar10, photos, another tfds name, or a path")
    test_dataset: str | None = _defining(None, "data that is the test split, whole")
    validation_dataset: str | None = _defining(None, "data that is the validation split, whole")
    data_dir: str | None = _free(None, "where tfds keeps its data; unset: its own default")
    image_size: int | None = _defining(None, "resize and centre-crop image files to this", low=1, high=MAX_IMAGE_SIDE)
    flip: bool = _defining(False, "mirror half of the training images")
    crop_size: int | None = _defining(None, "train on random crops of this size", low=1, high=MAX_IMAGE_SIDE)
    validation_examples: int = _defining(0, "images held out from the training split", low=0)
    eval_examples: int | None = _free(None, "score only N test images, from all over the split", low=1)
    patience: int | None = _free(
        None, "use the best weights by validation, and stop N evaluations after them; 0: never stop early", low=0
    )

    workdir: str | None = _free(None, "the run directory; unset: under runs/, named from the settings")
    log_every_steps: int = _free(100, "steps between training lines", low=1)
    eval_every_steps: int = _free(1560, "steps between evaluations", low=1)
    sample_every_steps: int = _free(7800, "steps between sample grids; 0: none", low=0)
    checkpoint_every_steps: int = _free(1560, "steps between checkpoints", low=1)
    checkpoint_every_minutes: float = _free(10.0, "also save after this long; 0: never", low=0)
    keep_checkpoints: int = _free(3, "how many of the newest checkpoints to keep", low=2)
    keep_every_steps: int | None = _free(None, "also save, and keep for good, every N steps", low=1)
    max_skipped_steps: int = _free(10, "non-finite steps in a row that end the run as diverged", low=1)
    profile_steps: str | None = _free(None, "A:B traces steps A to B for XProf")

    platform: str | None = _free(None, "stop at once if it is absent", choices=("cpu", "gpu", "tpu"))
    deterministic: bool = _free(False, "bit-repeatable on GPUs too")
    coordinator: str | None = _free(None, "HOST:PORT of process 0, where hosts cannot find each other")
    num_processes: int | None = _free(None, "how many processes take part", low=1)
    process_id: int | None = _free(None, "which of them this is, from 0", low=0)
    join_seconds: int = _free(300, "how long a host waits for the others to start", low=1, high=86400)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Settings":
        """Checks the values, and fills in defaults for the rest."""
        settings = cls(**{name: check(name, value) for name, value in values.items()})
        settings._check_together()
        return settings

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def replace(self, **changes: Any) -> "Settings":
        return Settings.of(self.to_dict() | changes)

    @property
    def anneals(self) -> bool:
        """Whether the learning rate falls to zero at the last step."""
        return self.schedule in ("cosine", "linear") or self.cooldown_steps > 0

    @property
    def levels(self) -> int:
        return self.n_codes or 2**self.n_bits

    @property
    def unit(self) -> str:
        """Of the scores."""
        return "bits/code" if self.n_codes else "bits/dim"

    def defining(self) -> dict[str, Any]:
        """The settings that the last weights depend on. The length is one where the schedule ends with it."""
        names = [*(name for name, rule in RULES.items() if rule.defines_run), "cooldown_steps"]
        if self.anneals:
            names += ["num_steps"] if self.num_steps else ["num_steps", "num_epochs"]
        unused = {} if self.schedule == "exponential" else {"lr_decay": Settings.lr_decay}
        return {name: getattr(self, name) for name in names} | unused

    def fixed(self) -> dict[str, Any]:
        """Those of them that a resumed run can never change. A cool-down may move until it has begun."""
        return dataclasses.replace(self, cooldown_steps=0).defining()

    def datasets(self) -> dict[str, str]:
        """Those of the settings that name data which are set."""
        return {name: x for name in DATASETS if (x := getattr(self, name))}

    def parts(self) -> dict[str, str]:
        """The names of its parts, by kind."""
        return {kind: name for kind in registry.KINDS if (name := getattr(self, kind, None))}

    def default_workdir(self) -> str:
        # Only departures from the defaults count, so that a new setting renames no one's run.
        changed = {name: x for name in self.fixed() if (x := getattr(self, name)) != getattr(Settings, name)}
        digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]
        data = re.sub(r"\W+", "_", self.dataset.rstrip("/").rpartition("/")[2])[:40]
        return f"runs/{data}-{self.precision}-seed{self.seed}-{digest}"

    def training_shape(self, image: tuple[int, int, int]) -> tuple[int, int, int]:
        """The rows, columns and channels that a step takes of each training image."""
        if self.crop_size and self.crop_size > min(image[:2]):
            raise UserError(f"crop_size={self.crop_size} does not fit in {image[1]}x{image[0]} training images")
        return (self.crop_size, self.crop_size, image[2]) if self.crop_size else image

    @property
    def profile_range(self) -> range:
        if self.profile_steps is None:
            return range(0)
        match = re.fullmatch(r"(\d+):(\d+)", self.profile_steps)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UserError(f"profile_steps must be A:B with 1 <= A <= B, not {self.profile_steps!r}")
        return range(int(match[1]), int(match[2]) + 1)

    def require_effect(self) -> None:
        """Refuses what a new run would ignore. A stored run may have such settings."""
        if self.schedule != "exponential" and self.lr_decay not in (Settings.lr_decay, 1):
            raise UserError(f"lr_decay={self.lr_decay} has no effect under schedule={self.schedule}: leave it out")
        for name in ("epsilon", "epsilon_root", "learning_rate", "weight_decay", "clip_norm"):
            if (value := getattr(self, name)) and not 1e-37 <= value <= 1e38:
                raise UserError(f"{name}={value} is outside float32's range, 1e-37 to 1e38")

    def _check_together(self) -> None:
        _ = self.profile_range
        check_codes(self)
        check_prediction(self.prediction, self.distribution)
        if self.distribution == "softmax" and self.n_bits > 12:
            raise UserError(f"softmax has an output for each level, and takes up to 12 bits, not n_bits={self.n_bits}")
        if self.attention_layers > (most := (self.n_resnet + 1) // 2):
            raise UserError(
                f"attention_layers is at most {most} for n_resnet={self.n_resnet}: one for every second block"
            )
        if self.epsilon == self.epsilon_root == 0:
            raise UserError("epsilon and epsilon_root cannot both be 0")
        if self.branch_from and self.parent_step is None:
            raise UserError("branch_from needs parent_step, the checkpoint to start from")
        if self.parent_step is not None and not (self.branch_from or self.init_from):
            raise UserError("step (parent_step) chooses a checkpoint of resume or init_from, and neither is given")
        cluster = [getattr(self, name) for name in CLUSTER]
        if cluster.count(None) not in (0, 3):
            raise UserError("coordinator, num_processes and process_id go together: give all three")
        if self.coordinator and not re.fullmatch(r".+:\d{1,5}", self.coordinator):
            raise UserError(f"coordinator must be HOST:PORT, not {self.coordinator!r}")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise UserError(f"process_id={self.process_id} must be below num_processes={self.num_processes}")


RULES: dict[str, Rule] = {field.name: field.metadata["rule"] for field in dataclasses.fields(Settings)}
_TYPES = {field.name: typing.get_args(field.type) or (field.type,) for field in dataclasses.fields(Settings)}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def kind(name: str) -> type:
    """A setting's type, None aside."""
    if name not in RULES:
        raise UserError(f"unknown setting {name!r}{suggest(name, RULES)}")
    return _TYPES[name][0]


def choices(name: str) -> tuple[str, ...]:
    return registry.names(name) if name in registry.KINDS else RULES[name].choices


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def check(name: str, value: Any) -> Any:
    """The value in its canonical form, or an error that names the setting."""
    wanted, rule = kind(name), RULES[name]
    if value is None and type(None) in _TYPES[name]:
        return None
    accepted = {int: numbers.Integral, float: numbers.Real}.get(wanted, wanted)
    if not isinstance(value, accepted) or isinstance(value, bool) != (wanted is bool) or value == "":
        raise UserError(f"{name} must be {_KINDS[wanted]}, not {value!r}")
    value = wanted(value)
    if name in registry.KINDS:  # whether it is registered matters only to those who use it, not to read a run's logs
        if not re.fullmatch(registry.NAME, value.lower()):
            registry.require(name, value)
        return value.lower()
    if known := rule.choices:
        value = value.lower()
        if value not in known:
            raise UserError(f"{name} must be one of {', '.join(known)}, not {value!r}")
        return "fp32" if value == "highest" else value
    if wanted in (int, float):
        high = min(rule.high, MAX_INT) if wanted is int else rule.high
        if not (rule.low <= value <= high and value < rule.below):
            top = f" and at most {high}" if high < math.inf else " and finite"
            top = f" and below {rule.below}" if rule.below < math.inf else top
            raise UserError(f"{name} must be at least {rule.low}{top}, not {value}")
    return value


def check_prediction(prediction: str, distribution: str) -> None:
    if check("prediction", prediction) == "relative" and distribution != "logistic_mixture":
        raise UserError(
            f"prediction=relative moves the means and scales of logistic_mixture, "
            f"so it has no meaning with distribution={distribution}"
        )


def check_codes(settings: Any) -> None:
    """For settings, or a network. Codes get a softmax, so `distribution` may say so or stay at its default."""
    if check("n_codes", settings.n_codes) is None:
        return
    allowed = {name: [getattr(Settings, name)] for name in NOT_FOR_CODES}
    for name, values in (allowed | {"distribution": [Settings.distribution, "softmax"]}).items():
        if (value := getattr(settings, name, values[0])) not in values:
            raise UserError(f"{name}={value} has no meaning with n_codes: leave it out")


def parse(name: str, text: str) -> Any:
    """A setting's value from the text of a flag."""
    wanted, word = kind(name), text.strip().lower()
    no_limit = word == "any" if name == "platform" else word == "all" and wanted is not str  # a folder may be `all`
    if type(None) in _TYPES[name] and (no_limit or word in ("none", "")):
        return None
    if wanted is bool:
        truth = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
        return check(name, truth.get(word, text))
    try:
        value = wanted(text)
    except ValueError:
        value = text
    return check(name, value)


def canonical_precision(name: str) -> str:
    return check("precision", name)


def default_config(**overrides: Any) -> ConfigDict:
    """The defaults, with overrides, as the locked `ConfigDict` that a config file's `get_config` returns."""
    return ConfigDict(Settings.of(overrides).to_dict()).lock()
