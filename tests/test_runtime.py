"""What the commands set for the whole process."""

import os
import platform

import pytest

from pixelcnn import runtime
from tests.support import succeed

PROBE = """
import resource
from pixelcnn import runtime

runtime.configure("cpu")
import jax, jax.numpy as jnp, numpy as np
from pixelcnn.parallel import devices

program = devices.spread(lambda _, x: (jnp.tanh(x @ x.T) @ x).sum(1), "a program with 100 MB of scratch memory")
x, faults = np.ones((jax.device_count() * 5120, 64), np.float32), []
for _ in range(9):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    program(None, x).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(np.median(faults) * resource.getpagesize())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
@pytest.mark.parametrize("devices", ["1", "2"])
def test_a_program_keeps_its_scratch_memory_from_call_to_call(devices):
    assert float(succeed(program=("-c", PROBE), env={"JAX_NUM_CPU_DEVICES": devices}).out) < 10e6


def test_deterministic_asks_xla_as_it_advises_and_leaves_its_filter_on(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    assert not runtime.is_deterministic()
    runtime.add_xla_flags(runtime.DETERMINISTIC_FLAGS)
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_exclude_nondeterministic_ops=true"
    assert runtime.is_deterministic()
    runtime.add_xla_flags("--xla_gpu_autotune_level=0")
    assert not runtime.is_deterministic()
