"""Compiling costs more than anything else here, so most tests share one tiny model and one compile cache.

The suite runs on two virtual CPU devices. With PIXELCNN_TEST_ACCELERATOR=1 it runs on whatever jax finds.
"""

import atexit
import importlib.metadata
import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path

if "PYTEST_XDIST_WORKER" not in os.environ:  # workers and subprocesses inherit these
    _scratch = tempfile.mkdtemp(prefix="pixelcnn-tests-")
    atexit.register(shutil.rmtree, _scratch, ignore_errors=True)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_scratch}/xla")
    # XLA fuses as usual, and LLVM takes half the time.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # this halves it again; later versions lack the flag
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    if os.environ.get(
        "PIXELCNN_TEST_ACCELERATOR"
    ):  # the tests' own processes share the GPU, and must agree bit for bit
        os.environ["XLA_FLAGS"] = "--xla_gpu_exclude_nondeterministic_ops=true"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    else:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", TPU_SKIP_MDS_QUERY="1")
    os.environ.update(
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        PYTHONDONTWRITEBYTECODE="",  # or each subprocess would spend seconds compiling its imports
        PYTHONPYCACHEPREFIX=f"{_scratch}/bytecode",
        PYTHONPATH=str(Path(__file__).parent.parent),
        TFDS_DATA_DIR=f"{_scratch}/tfds",
        # Nothing may look for a cloud.
        GCSFS_NO_TELEMETRY="1",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST="127.0.0.1:9",
        GCE_METADATA_ROOT="127.0.0.1:9",
        GCE_METADATA_IP="127.0.0.1:9",
        PIXELCNN_CIFAR10_URL="http://127.0.0.1:9/",
    )
    for _name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[_name]  # all traffic is on loopback

import filelock
import hypothesis
import jax
import numpy as np
import pytest

from pixelcnn.cli import main
from tests import support

ON_ACCELERATOR = bool(os.environ.get("PIXELCNN_TEST_ACCELERATOR"))
_TESTS_RUN = itertools.count(1)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    return 0 if ON_ACCELERATOR else 2  # a TPU admits one process


def pytest_runtest_setup(item):
    if ON_ACCELERATOR and (item.get_closest_marker("two_cpus") or "paired" in item.fixturenames):
        pytest.skip("it needs the two virtual CPU devices")


def pytest_runtest_logfinish():
    """With jax 0.12 a compiled program holds hundreds of memory maps, and Linux allows a process 65,530."""
    if next(_TESTS_RUN) % 200 == 0:
        jax.clear_caches()


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("PIXELCNN_TEST_DATA")
    if not folder:
        pytest.skip("PIXELCNN_TEST_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a path that only the first worker to ask has to make."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get(name, make):
        with filelock.FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get


@pytest.fixture(scope="session")
def tiny_data(once):
    def make(path):
        labels = np.arange(51) % 3
        images = support.smooth_images(51)
        np.savez(path, x_train=images[:40], y_train=labels[:40], x_test=images[40:], y_test=labels[40:])

    return once("tiny.npz", make)


@pytest.fixture(scope="session")
def tiny(tiny_data):
    """The flags of the tiny run: 12 steps, over more than two epochs, with dropout."""
    return [f"--dataset={tiny_data}", *(f"--{name}={value}" for name, value in support.TINY.items())]


@pytest.fixture(scope="session")
def unbroken(once, tiny):
    """The tiny run, finished. Tests that change it take `run_copy`."""
    return once("unbroken", lambda path: run_here("train", *tiny, f"--workdir={path}"))


@pytest.fixture(scope="session")
def relative(tiny_data):
    """The flags of a tiny run with all that is not the paper's."""
    values = support.TINY | support.RELATIVE | {"dataset": tiny_data}
    return [f"--{name}={value}" for name, value in values.items()]


@pytest.fixture(scope="session")
def relative_run(once, relative):
    return once("relative", lambda path: run_here("train", *relative, f"--workdir={path}"))


@pytest.fixture(scope="session")
def paired(once, tiny):
    """The same run on two hosts, with a checkpoint of every step."""

    def make(path):
        results = support.run_pair(*tiny, "--checkpoint_every_steps=1", "--keep_checkpoints=12", f"--workdir={path}")
        printed = [(one.status, str(path) in one.out, "bits/dim" in one.err) for one in results]
        assert printed == [(0, True, True), (0, False, False)], results

    return once("paired", make)


@pytest.fixture
def paired_to_step_8(paired, tmp_path):
    """A copy of it, as if it had been killed then."""
    run = shutil.copytree(paired, tmp_path / "run")
    for step in range(9, 13):
        shutil.rmtree(run / "checkpoints" / str(step))
    return run


@pytest.fixture
def run_copy(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken, tmp_path / "run"))


def run_here(*arguments):
    """Runs a command in this process, where it shares compiled programs with the other tests. Gives its status."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        main([*map(str, arguments)])
    except SystemExit as leaving:
        return leaving.code
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 0


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        return support.Result(run_here(*arguments), *capfd.readouterr())

    return run


@pytest.fixture
def plant(monkeypatch):
    """Replaces an attribute, and makes jax forget what it traced before and after."""

    def replace(owner, name, value):
        monkeypatch.setattr(owner, name, value)
        jax.clear_caches()

    yield replace
    jax.clear_caches()
