"""Helpers that several test files share."""

import atexit
import contextlib
import functools
import hashlib
import http.server
import io
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from PIL import Image

from pixelcnn.model.network import parameter_shapes
from pixelcnn.storage import checkpoints
from pixelcnn.storage.run_directory import RunDirectory

ROOT = Path(__file__).parent.parent
TINY = {
    "n_resnet": 1,
    "n_feature": 4,
    "n_logistic_mix": 2,
    "n_resolutions": 2,
    "batch_size": 8,
    "init_batch_size": 8,
    "learning_rate": 0.01,
    "num_steps": 12,
    "log_every_steps": 3,
    "eval_every_steps": 6,
    "checkpoint_every_steps": 4,
}
RELATIVE = {
    "prediction": "relative",
    "flip": True,
    "crop_size": 5,
    "class_conditional": True,
    "optimizer": "muon_all",
    "weight_decay": 0.1,
}


def manual(page, heading):
    """The text under a heading, as far as the next one."""
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^##|\Z)", (ROOT / "docs" / page).read_text(), re.S | re.M)[1]


def example(page, heading):
    """The first block of Python under a heading."""
    return re.search(r"```python\n(.*?)```", manual(page, heading), re.DOTALL)[1]


@functools.cache
def released(version):
    """A folder with what that release stored and printed."""
    archive, folder = ROOT / f"tests/storage/released/{version}.tar.xz", tempfile.mkdtemp(prefix="pixelcnn-released-")
    line = f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}"
    assert line in archive.with_name("SHA256SUMS").read_text().splitlines(), "a release's archive must never change"
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shutil.unpack_archive(archive, folder, filter="data")
    return Path(folder)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *words):
        """The command ended in one line that names the cause."""
        assert self.status not in (0, 75), self.err
        assert "Traceback" not in self.err
        last = self.err.splitlines()[-1]
        assert last.startswith("error")
        for word in words:
            assert word in last


def start(*arguments, env=None, program=("-m", "pixelcnn"), **options):
    if jax.default_backend() == "tpu":
        pytest.skip("a TPU admits one process at a time")
    command = [sys.executable, *map(str, (*program, *arguments))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), **pipes, **options)


def finish(process, timeout=400):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def succeed(*arguments, timeout=400, **options):
    """Runs a command in a new process."""
    result = finish(start(*arguments, **options), timeout)
    assert result.status == 0, result.err
    return result


def start_pair(*flags, second=(), **options):
    """Two hosts on loopback. `second` are flags for the second alone."""
    cluster = f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"
    return [start("train", *flags, *cluster, f"--process_id={i}", *(second if i else ()), **options) for i in range(2)]


def run_pair(*flags, **options):
    return [finish(process) for process in start_pair(*flags, **options)]


def wait_for(process, text):
    seen = []
    for line in process.stderr:
        seen.append(line)
        if text in line:
            return
    raise AssertionError(f"{text!r} never came:\n{''.join(seen)}")


def slow_except(cases, quick):
    return [pytest.param(case, marks=() if case == quick else pytest.mark.slow) for case in cases]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def smooth_images(count, shape=(8, 8, 3), seed=0):
    """Random walks, so that there is something to learn."""
    generator = np.random.default_rng(seed)
    walk = generator.normal(0, 4, (count, *shape)).cumsum(1).cumsum(2) + generator.uniform(0, 255, (count, 1, 1, 1))
    return walk.clip(0, 255).astype(np.uint8)


def random_params(network, channels=3, seed=0):
    """Every parameter away from its initial value, with no compile."""
    generator = np.random.default_rng(seed)

    def leaf(path, like):
        centre, spread = {"gain": (0.7, 0.1), "bias": (0, 0.1)}.get(path[-1].key, (0, 0.3))
        return generator.normal(centre, spread, like.shape).astype(np.float32)

    return jax.tree.map_with_path(leaf, parameter_shapes(network, channels))


def log_of(run, timings=False):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [
        {key: x for key, x in line.items() if timings or key not in ("images_per_second", "seconds_left")}
        for line in lines
    ]


def change_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def save_folder(root, images_by_folder):
    for folder, images in images_by_folder.items():
        (root / folder).mkdir(parents=True)
        for i, image in enumerate(images):
            Image.fromarray(image).save(root / folder / f"{i:05d}.png")
    return root


def saved_steps(run):
    return sorted(RunDirectory(run).saved_steps())


def state_of(run, step=None):
    items = checkpoints.read(RunDirectory(run), step or saved_steps(run)[-1])
    return {f"{item}/{name}": array for item, arrays in items.items() for name, array in arrays.items()}


def assert_same_run(run, expected):
    """Bit for bit, timings aside."""
    assert log_of(run) == log_of(expected)
    found, wanted = ({name: x.tobytes() for name, x in state_of(one).items()} for one in (run, expected))
    assert [name for name in wanted if found[name] != wanted[name]] == []


def fake_cifar():
    return smooth_images(24, (32, 32, 3)), np.arange(24) % 10


def cifar_files(edition):
    """Six batches of four images, laid out as the data set's own page says."""
    images, labels = fake_cifar()
    planes, files = images.transpose(0, 3, 1, 2).reshape(6, 4, 3072), {}
    for i, (data, classes) in enumerate(zip(planes, labels.reshape(6, 4), strict=True)):
        name = f"cifar-10-batches-{edition}/" + (f"data_batch_{i + 1}" if i < 5 else "test_batch")
        if edition == "bin":
            files[f"{name}.bin"] = np.column_stack([classes, data]).astype(np.uint8).tobytes()
        else:
            files[name] = pickle.dumps({b"data": data, b"labels": classes.tolist()}, protocol=2 + i % 4)
    return files


def cifar_archive(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


@contextlib.contextmanager
def serving(handler):
    """An HTTP server on loopback. Gives its address."""
    handler.log_message = lambda *_: None
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # clients hang up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def total_probability(network, params, shape, context=None):
    """The sum over every image of a shape; or, given a `context` image, over every value of its last pixels."""
    levels, count = 2**network.n_bits, int(np.prod(shape))
    images = np.stack(np.unravel_index(np.arange(levels**count), (levels,) * count), axis=1).astype(np.uint8)
    pixels = count // shape[2]
    if context is not None:
        images = np.concatenate([np.tile(context.ravel()[:-count], (len(images), 1)), images], axis=1)

    @jax.jit
    def nats(images):
        labels = jax.numpy.zeros(len(images), "int32") if network.n_classes else None
        each = network.output_distribution.log_prob(network.apply({"params": params}, images, labels), images)
        return each.reshape(len(images), -1)[:, -pixels:].sum(axis=1)

    batches = images.reshape(-1, min(len(images), 4096), *(shape if context is None else context.shape))
    return sum(np.exp(np.float64(nats(batch))).sum() for batch in batches)


def moved_by_each_colour(network, params, shape):
    """Whether the outputs for colour j change by a bit when colour i and all later ones do, at [j, i]."""
    count, image = int(np.prod(shape)), smooth_images(1, shape).ravel() >> 8 - network.n_bits
    changed = image ^ 2 ** (network.n_bits - 1)
    images = np.where(np.arange(count) >= np.arange(count + 1)[:, None], changed, image).reshape(-1, *shape)
    labels = np.int32([0]) if network.n_classes else None
    width = network.output_distribution.width(shape[2])
    forward = jax.jit(lambda x: network.apply({"params": params}, x[None], labels)[..., :width])
    outputs = np.array([forward(one) for one in images]).reshape(count + 1, count, -1)
    return (outputs != outputs[-1]).any(axis=-1)[:-1].T


def write_run(root, name, scores, data="same", kind="cpu", extra=(), record=(), **settings):
    """A run's three JSON files. `scores` are at steps 100, 200 and so on, of 300."""
    folder = root / name
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"num_steps": 300, **settings}))
    facts = {"hash": data, "test_hash": data, "train_examples": 50_000}
    record = {"format_version": 1, "devices": {"kind": kind, "count": 1}, "data": facts, **dict(record)}
    (folder / "run.json").write_text(json.dumps(record))
    lines = [{"step": 100 * i, "test_bpd": x, "test_examples": 10_000} for i, x in enumerate(scores, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [*lines, *extra]))
    return folder
