"""Writes a run's weights rounded to bfloat16 and compressed to about a third. `bunzip2` makes a model file of them.

python scripts/small_copy.py RUN model.safetensors.bz2
"""

import argparse
import bz2
import concurrent.futures
import dataclasses
import tempfile
from pathlib import Path

import jax
import numpy as np

from pixelcnn import files
from pixelcnn.errors import UserError
from pixelcnn.storage import model_file
from pixelcnn.storage.models import open_model

_STREAM_BYTES = 2**23  # bzip2 streams can be joined, so each core compresses its own


def write(run: str, output: str) -> int:
    """Gives the step that the weights are from."""
    model = open_model(run)
    rounded = jax.tree.map(lambda x: x.astype(jax.numpy.bfloat16).astype(np.float32), model.weights)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.safetensors"
        model_file.write(path, dataclasses.replace(model, weights=rounded))
        content = path.read_bytes()
    pieces = (content[start : start + _STREAM_BYTES] for start in range(0, len(content), _STREAM_BYTES))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        files.write(output, b"".join(pool.map(bz2.compress, pieces)))
    return model.step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("output")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # the GPU may be scoring
    try:
        print(f"step {write(options.run, options.output)}")
    except UserError as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
