"""The parser, and the flags and output that several commands share."""

import argparse
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pixelcnn import config
from pixelcnn.config import AS_TRAINED
from pixelcnn.errors import UserError


class Parser(argparse.ArgumentParser):
    """Complains in one line, and suggests the flag that was probably meant."""

    def __init__(self, **options: Any) -> None:
        wide = functools.partial(argparse.HelpFormatter, max_help_position=34)
        super().__init__(allow_abbrev=False, formatter_class=wide, **options)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(argv)
        if unknown:
            word = unknown[0].partition("=")[0]
            kind = "flag" if word.startswith("-") else "argument"
            self.error(f"unknown {kind} {word}{config.suggest(word, self._option_string_actions)}")
        return arguments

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
    parser.add_argument("model", metavar="MODEL", help="a run directory or a model file", **options)
    parser.add_argument("--step", type=natural, metavar="N", help="which checkpoint (default: the latest)")
    parser.add_argument("--weights", choices=("ema", "raw"), help="default: ema, or the only ones there are")
    if precision:
        parser.add_argument("--precision", type=like("precision"), metavar="P", help="default: as trained")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data_dir", metavar="DIR", help="where tfds keeps its data")
    parser.add_argument(
        "--image_size",
        type=lambda text: text if text == AS_TRAINED else like("image_size")(text),
        default=AS_TRAINED,
        metavar="N",
        help="resize and centre-crop image files (default: as trained; none: do not)",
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
