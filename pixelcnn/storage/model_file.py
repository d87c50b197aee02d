"""A model as one safetensors file."""

import json
import zlib
from collections.abc import Mapping

import safetensors.numpy
from etils import epath

from pixelcnn import files
from pixelcnn.config import Settings
from pixelcnn.errors import UserError, brief, require_format
from pixelcnn.storage import trees
from pixelcnn.storage.saved_model import SavedModel

FORMAT_VERSION = 1
_DESCRIPTION = ("settings", "provenance", "step")


def require_name(path: str) -> None:
    """Keeps arguments given in the wrong order from overwriting a checkpoint."""
    if not path.endswith(".safetensors"):
        raise UserError(f"the output's name must end in .safetensors, and {path} does not")
    files.require_writable(path)


def write(path: files.PathLike, model: SavedModel) -> None:
    tensors = {
        f"{kind}/{name}": array.copy(order="C")
        for kind, arrays in model.weights.items()
        for name, array in arrays.items()
    }
    values = (model.settings.to_dict(), model.record, model.step)
    metadata = {key: json.dumps(value) for key, value in zip(_DESCRIPTION, values, strict=True)}
    metadata["checksum"] = _checksum(tensors, metadata)
    metadata |= {"format": "pixelcnn", "format_version": str(FORMAT_VERSION)}
    files.write(path, safetensors.numpy.save(tensors, metadata))


def read(path: epath.Path) -> SavedModel:
    content = path.read_bytes()
    try:
        tensors = safetensors.numpy.load(content)
        # safetensors gives the metadata of local files only. The header is its length, then JSON.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(
            f"{path} is not a whole model file ({brief(error)}); "
            "for another project's checkpoint, use `pixelcnn import`"
        ) from error
    if metadata.get("format") != "pixelcnn":
        raise UserError(f"{path} is a safetensors file, but not a pixelcnn model")
    version = metadata.get("format_version", "")
    require_format(int(version) if version.isdecimal() else None, FORMAT_VERSION, path)
    if metadata.get("checksum") != _checksum(tensors, metadata):
        _name_any_wrong_parameter(path, tensors, metadata)
        raise UserError(f"{path} is damaged: its checksum does not match")
    return _assemble(tensors, metadata)


def _assemble(tensors: trees.Flat, metadata: Mapping[str, str]) -> SavedModel:
    weights: dict[str, trees.Flat] = {}
    for key, array in tensors.items():
        kind, _, name = key.partition("/")
        weights.setdefault(kind, {})[name] = array
    settings, record, step = (json.loads(metadata[key]) for key in _DESCRIPTION)
    return SavedModel(Settings.of(settings), record, step, weights)


def _name_any_wrong_parameter(path: epath.Path, tensors: trees.Flat, metadata: Mapping[str, str]) -> None:
    """An edited file fails its checksum too, but the edit is the more useful thing to report."""
    try:
        model = _assemble(tensors, metadata)
        shapes = model.parameter_shapes()
    except (ValueError, KeyError, TypeError):
        return
    for arrays in model.weights.values():
        trees.fill(shapes, arrays, f"{path} (whose checksum does not match)")


def _checksum(tensors: trees.Flat, metadata: Mapping[str, str]) -> str:
    description = "\n".join(metadata.get(key, "") for key in _DESCRIPTION)
    return f"{trees.checksum(tensors)}{zlib.crc32(description.encode()):08x}"
