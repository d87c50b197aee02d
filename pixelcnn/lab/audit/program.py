"""Reads the training step as it is handed to the compiler."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

from pixelcnn.lab.audit.subject import BATCH, Check, Subject
from pixelcnn.model.precision import Arithmetic, Policy
from pixelcnn.training import step
from pixelcnn.training.optimizer import Update

_INTEGERS = {"i1", "i8", "ui8", "ui16", "i32", "ui32", "i64", "ui64", "index"}  # the last is in library calls


class Product(NamedTuple):
    """A convolution or matrix product."""

    arithmetic: str | None  # that of the layer that asked for it, or the `in_float32` scope that it is in
    precision: tuple[str, ...]
    operands: tuple[str, ...]
    result: str


def products(text: str) -> list[Product]:
    """From StableHLO with debug information. Layers of one shape share a function, and so a line."""
    locations = dict(re.findall(r'^(#loc\d*) = loc\("(.*?)"', text, re.MULTILINE))
    functions = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=func\.func |\Z)", text, re.DOTALL))
    callers = collections.defaultdict(list)
    for function, body in functions.items():
        for called, location in re.findall(r"call @([\w.]+).*loc\((#loc\d*)\)", body):
            callers[called].append((function, location))

    def asker(function: str, location: str) -> str | None:
        """A loop's body is a function of its own, so its scope is noted only where it is called."""
        if scope := re.findall(r"(?:arithmetic_|(?=float32_))(\w+)", locations.get(location, "")):
            return scope[-1]
        outer = {asker(*call) for call in callers[function]}
        return outer.pop() if len(outer) == 1 else None

    found = []
    for function, body in functions.items():
        for line in re.findall(r"stablehlo\.(?:convolution|dot_general).*", body):
            *operands, result = re.findall(r"tensor<(?:\d+x)*(\w+)>", line)[-3:]
            modes = re.findall(r"\b(DEFAULT|HIGHEST|HIGH)\b", line) or ["DEFAULT"] * 2
            name = asker(function, re.findall(r"#loc\d*", line)[-1])
            found.append(Product(name, tuple(modes), tuple(operands), result))
    return found


def check_precision(text: str, policy: Policy) -> Check:
    def is_right(product: Product) -> bool:
        asker = product.arithmetic or ""
        name, is_exempt = asker.removesuffix("_wide"), asker.startswith("float32_")
        if not is_exempt and name not in (policy.name, *["fp32"] * (policy.name == "mixed")):
            return False
        arithmetic = Arithmetic("fp32" if is_exempt else name, policy.platform, asker.endswith("_wide"))
        [dtype, *_] = jax.eval_shape(arithmetic.operand, jax.ShapeDtypeStruct((), "float32"))
        wanted = {"float32": "f32", "bfloat16": "bf16"}[dtype.dtype.name]
        return set(product.precision) == {arithmetic.lax_precision.name} and set(product.operands) == {wanted}

    found = products(text)
    wrong = [product for product in found if not is_right(product)]
    counts = collections.Counter((x.arithmetic or "no chosen arithmetic").removesuffix("_wide") for x in found)
    listed = ", ".join(f"{count} in {name}" for name, count in counts.items())
    detail = f"{len(found)} distinct products, forward and backward: {listed}; {len(wrong)} wrong, and none may be"
    is_reached = policy.name in counts or (policy.name == "fp32" and "float32_network" in counts)
    return Check("precision reaches every product", not wrong and is_reached, detail)


def check_types(text: str) -> Check:
    """A step may hold bfloat16 only if a product reads it. `check_precision` says which ones should."""
    found = set(re.findall(r"tensor<(?:\d+x)*([a-z]\w*)", text))
    narrow = any("bf16" in product.operands for product in products(text))
    stray = found - _INTEGERS - {"f32"} - ({"bf16"} if narrow else set())
    detail = f"with 64-bit types switched on, the step uses {', '.join(sorted(found))}; "
    return Check("types", not stray, detail + f"unintended: {', '.join(sorted(stray)) or 'none'}")


def checks(subject: Subject) -> Iterator[Check]:
    update, policy = Update.of(subject.settings, subject.network), subject.network.policy
    with jax.enable_x64(True):  # which is when a stray Python or NumPy number would show
        lowered = step.lower(update, (2, BATCH, *subject.images.shape), [subject.device])
    text = lowered.as_text(debug_info=True)
    yield check_precision(text, policy)
    yield check_types(text)
