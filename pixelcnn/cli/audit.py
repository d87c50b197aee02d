"""Check that this hardware's numbers can be trusted. Given a MODEL, also show where rounding costs it bits."""

import argparse
import dataclasses
import sys
import textwrap

from pixelcnn import runtime
from pixelcnn.cli import flags
from pixelcnn.cli import settings as settings_flags
from pixelcnn.config import DATASETS
from pixelcnn.errors import UserError

_WITH_A_MODEL = ("precision", "dataset", "data_dir", "image_size", "eval_examples", "platform", "deterministic")
_DEFAULT_EXAMPLES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, precision=False, nargs="?")
    flags.add_json(parser)
    settings_flags.add_arguments(parser)
    parser.epilog = f"With a MODEL it takes --{', --'.join(_WITH_A_MODEL)}. Without, any training flag."


def run(arguments: argparse.Namespace) -> None:
    from pixelcnn.lab import audit
    from pixelcnn.storage.models import describe

    given = arguments.given
    if arguments.model:
        if extra := sorted(given.keys() - set(_WITH_A_MODEL)) + ["config"] * bool(arguments.config):
            raise UserError(f"--{extra[0]} does not go with a MODEL, which has its own settings")
        fresh = {"platform": None, "eval_examples": _DEFAULT_EXAMPLES}
        settings = describe(arguments.model).settings.replace(**fresh | given)
    else:
        if arguments.weights or arguments.step is not None:
            raise UserError("--step and --weights go with a MODEL")
        settings = settings_flags.resolve(arguments)
        if settings.dataset == "cifar10":  # any 32x32 photographs will do, and these need no download
            settings = settings.replace(**dict.fromkeys(DATASETS) | {"dataset": "photos", "validation_examples": 0})
    runtime.configure(settings.platform, settings.deterministic)

    checks = []
    for check in audit.audit(
        audit.Request(settings, arguments.model, arguments.weights, arguments.step, given.get("dataset"))
    ):
        checks.append(check)
        verdict = "N/A " if not check.applied else "PASS" if check.passed else "FAIL"
        # With --json they are progress, which is all that is left of an audit that is cut short.
        stream = sys.stderr if arguments.json else sys.stdout
        print(f"{verdict}  {check.name}\n{textwrap.indent(check.detail, '      ')}", file=stream, flush=True)
    if arguments.json:
        flags.print_json({"checks": [dataclasses.asdict(check) for check in checks]})
    if failed := [check.name for check in checks if not check.passed]:
        raise UserError(f"{len(failed)} of {len(checks)} checks failed: {'; '.join(failed)}")
