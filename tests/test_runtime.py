"""Where the commands run their programs on a CPU, and what follows from it."""

import json
import os
import platform

import pytest

import pixelcnn
from pixelcnn import runtime
from pixelcnn.training.job import Job
from tests.support import TINY, assert_same_run, succeed

PROBE = """
import json, resource, sys
from pixelcnn import runtime

runtime.configure("cpu", alone=sys.argv[1] == "True")
import jax, jax.numpy as jnp, numpy as np
from pixelcnn.parallel import devices

program = devices.local_pmap(lambda x: (jnp.tanh(x @ x.T) @ x).sum(), "a program with 100 MB of scratch memory")
x, faults, have_ended = np.ones(jax.device_count() * 5120 * 64 + 1, np.float32), [], []
x = x[1:].reshape(-1, 5120, 64)  # too large and too badly aligned for jax to take as it is
for _ in range(9):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    result = program(x)
    have_ended.append(result.is_ready())
    result.block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(json.dumps([runtime.runs_inline(), all(have_ended), np.median(faults) * resource.getpagesize()]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("alone", "env", "expected"),
    [
        (True, {"JAX_NUM_CPU_DEVICES": "1"}, True),
        (False, {"JAX_NUM_CPU_DEVICES": "1"}, False),
        (True, {"JAX_NUM_CPU_DEVICES": "2"}, False),
        (True, {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}, False),
    ],
)
def test_one_device_alone_runs_inline_and_every_layout_keeps_its_scratch_memory(alone, env, expected, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)
    is_inline, has_ended, new_bytes = json.loads(succeed(alone, program=("-c", PROBE), env=env).out)
    assert is_inline == expected
    assert has_ended or not is_inline
    if platform.libc_ver()[0] == "glibc":
        assert new_bytes < 10e6


def test_inline_a_step_is_logged_before_the_next_begins(unbroken, tiny_data, tmp_path, monkeypatch):
    """Otherwise a line's speed would include the next step, and the line before a pause would have one for free."""
    begun, seen, batch = [], [], Job.batch
    monkeypatch.setattr(runtime, "runs_inline", lambda: True)
    monkeypatch.setattr(Job, "batch", lambda job, step: begun.append(step) or batch(job, step))
    pixelcnn.train(
        TINY, dataset=tiny_data, workdir=tmp_path, callback=lambda line: seen.append((line["step"], begun[-1]))
    )
    assert sorted(set(seen)) == [(3, 3), (6, 6), (9, 9), (12, 12)]
    assert_same_run(tmp_path, unbroken)


def test_deterministic_asks_xla_as_it_advises_and_leaves_its_filter_on(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    assert not runtime.is_deterministic()
    runtime.add_xla_flags(runtime.DETERMINISTIC_FLAGS)
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_exclude_nondeterministic_ops=true"
    assert runtime.is_deterministic()
    runtime.add_xla_flags("--xla_gpu_autotune_level=0")
    assert not runtime.is_deterministic()
