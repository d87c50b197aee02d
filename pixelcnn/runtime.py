"""Settings of the whole process, which the commands make before jax starts its devices."""

import contextlib
import ctypes
import gc
import importlib.util
import logging
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pixelcnn.errors import UserError, brief

DETERMINISTIC_FLAGS = "--xla_gpu_exclude_nondeterministic_ops=true"
# In jax 0.10 and 0.11 this also skips the filter that removes cuDNN's non-deterministic algorithms.
_NO_AUTOTUNING = "--xla_gpu_autotune_level=0"

_CACHE_BYTES = 2 * 2**30
_LLVM_LEVEL = "xla_backend_optimization_level"
_ASYNC_DISPATCH = "jax_cpu_enable_async_dispatch"


def configure(
    wanted_platform: str | None = None,
    deterministic: bool = False,
    cross_compiles: bool = False,
    as_notebook: bool = False,
    alone: bool = True,
) -> None:
    """With `as_notebook`, only the programs that ask for `compiler_options` get them, as under `pixelcnn.train`.

    A process that is one of several hosts is not `alone`.
    """
    if deterministic:
        add_xla_flags(DETERMINISTIC_FLAGS)
    if cross_compiles:
        add_xla_flags(_NO_AUTOTUNING)  # autotuning would run the kernels
    no_plugins = not any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    on_cpu = no_plugins or (wanted_platform or os.environ.get("JAX_PLATFORMS")) == "cpu"
    inline = on_cpu and alone and not _has_virtual_devices()
    if on_cpu:
        _reuse_freed_memory(in_all_threads=not inline)
        if not cross_compiles and not as_notebook:
            _compile_quickly()
    gc.set_threshold(100_000)  # importing and tracing make millions of objects, nearly all of which stay

    import jax

    # Orbax logs each failure at length before raising it, and we report what it raises.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_orphaned
    if wanted_platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if inline:
        jax.config.update(_ASYNC_DISPATCH, False)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = {
        "jax_compilation_cache_dir": str(home / "pixelcnn" / "xla"),
        # A folder of the user's may hold other programs' entries, which are not ours to evict.
        "jax_compilation_cache_max_size": -1 if "JAX_COMPILATION_CACHE_DIR" in os.environ else _CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.3,
    }
    for option, value in cache.items():
        if option.upper() not in os.environ:
            jax.config.update(option, value)


def add_xla_flags(flags: str) -> None:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()


def is_deterministic() -> bool:
    """Whether XLA's flags make a GPU repeat its bits."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    return bool({DETERMINISTIC_FLAGS, "--xla_gpu_deterministic_ops=true"} & set(flags)) and _NO_AUTOTUNING not in flags


def compiler_options() -> dict[str, Any]:
    """What one program needs, in a process that was not configured, to give the same bits as in a command."""
    import jax

    is_set = _LLVM_LEVEL in os.environ.get("XLA_FLAGS", "")
    return {} if is_set or jax.default_backend() != "cpu" else {_LLVM_LEVEL: 1}


def runs_inline() -> bool:
    """Whether a program runs in the thread that calls it, so that it has ended when the call returns."""
    import jax

    return jax.default_backend() == "cpu" and not jax.config.read(_ASYNC_DISPATCH)


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """absl, which Orbax logs through, would give a bare root logger a handler, and so disable `basicConfig`."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


def devices(wanted_platform: str | None = None) -> list[Any]:
    """This process's devices, or an error if they are not of the wanted kind."""
    import jax

    try:
        found = jax.local_devices()
    except RuntimeError as error:
        raise UserError(f"jax cannot start its devices: {brief(error)}") from error
    if wanted_platform not in (None, found[0].platform):
        extra = "cuda" if wanted_platform == "gpu" else wanted_platform
        raise UserError(
            f"platform={wanted_platform}, but jax found only {found[0].platform} devices; "
            f"check the driver, and that the '{extra}' extra is installed"
        )
    return found


def _unless_orphaned(failure: Any) -> None:
    """After one write of a checkpoint fails, TensorStore prints this for each of the hundreds still pending."""
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def _compile_quickly() -> None:
    """LLVM's higher levels take twice as long, and gain nothing: the time is in libraries' matrix products."""
    if _LLVM_LEVEL not in os.environ.get("XLA_FLAGS", ""):
        add_xla_flags(f"--{_LLVM_LEVEL}=1")


def _has_virtual_devices() -> bool:
    has_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return has_flag or os.environ.get("JAX_NUM_CPU_DEVICES", "1") != "1"


def _reuse_freed_memory(in_all_threads: bool) -> None:
    """Stops glibc from returning each step's scratch memory to the kernel.

    XLA's CPU backend allocates it anew for every call, and the page faults take a third of the step. Only the main
    thread's arena keeps blocks of that size. Other threads can share it, but the compiler's then queue for its lock.
    So where it can, a program runs inline in the main thread.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        options = {mmap_max: 0, trim_threshold: -1} | ({arena_max: 1} if in_all_threads else {})
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
