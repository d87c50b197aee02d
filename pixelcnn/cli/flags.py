"""The parser, and the flags and output that several commands share."""

import argparse
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pixelcnn import config
from pixelcnn.cli import paths
from pixelcnn.config import AS_TRAINED, BEST
from pixelcnn.errors import UserError


class _Store(argparse.Action):
    def __call__(self, parser: Any, arguments: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        parser.note(self.dest, flag, value)
        setattr(arguments, self.dest, value)


class Parser(argparse.ArgumentParser):
    """Complains in one line, and suggests the flag that was probably meant."""

    def __init__(self, **options: Any) -> None:
        wide = functools.partial(argparse.HelpFormatter, max_help_position=34)
        super().__init__(allow_abbrev=False, formatter_class=wide, **options)
        self.register("action", None, _Store)
        self.given: dict[str, tuple[str | None, Any]] = {}  # by destination: the flag's spelling, and its value

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        self.given = {}
        arguments, unknown = self.parse_known_args(argv)
        if unknown:
            word = unknown[0].partition("=")[0]
            kind = "flag" if word.startswith("-") else "argument"
            self.error(f"unknown {kind} {word}{config.suggest(word, self._option_string_actions)}")
        return arguments

    def note(self, name: str, flag: str | None, value: Any) -> None:
        """A repeated flag overrides itself, with a warning. Two spellings, or two inputs, must agree."""
        earlier_flag, earlier = self.given.get(name, (flag, value))
        self.given[name] = flag, value
        if earlier == value:
            return
        if earlier_flag != flag:
            raise UserError(f"{earlier_flag} and {flag} are the same setting, with different values")
        if isinstance(value, paths.Input):
            raise UserError(f"{flag} takes one value, not {earlier} and {value}: run the command once for each")
        from pixelcnn import console

        console.warn(f"{flag} is given twice; using {value}, and not {earlier}")

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def like(setting: str) -> Callable[[str], Any]:
    """An argument type with the range of a setting."""

    def convert(text: str) -> Any:
        try:
            return config.parse(setting, text)
        except UserError as error:
            raise argparse.ArgumentTypeError(str(error).removeprefix(f"{setting} ")) from error

    return convert


positive, natural = like("batch_size"), like("seed")


def add_model(parser: argparse.ArgumentParser, precision: bool = True, **options: Any) -> None:
    about = "a run directory, a model file, or a packaged model, such as cifar10-lean"
    parser.add_argument("model", type=paths.Model, metavar="MODEL", help=about, **options)
    parser.add_argument(
        "--step",
        type=lambda text: BEST if text.strip().lower() == BEST else natural(text),
        metavar="N|best",
        help="which checkpoint (default: the latest); best goes by validation_bpd",
    )
    parser.add_argument("--weights", choices=("ema", "raw"), help="default: ema, or the only ones there are")
    if precision:
        parser.add_argument("--precision", type=like("precision"), metavar="P", help="default: as trained")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data_dir", type=paths.Input, metavar="DIR", help="where tfds keeps its data")
    parser.add_argument(
        "--image_size",
        type=lambda text: text if text == AS_TRAINED else like("image_size")(text),
        default=AS_TRAINED,
        metavar="N",
        help="resize image files to NxN (default: as trained; none: do not)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), allow_nan=False))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
