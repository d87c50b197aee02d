"""A slow, literal decoder of compressed pictures.

It follows docs/formats.md and shares no code with the package.
"""

import hashlib
import io
import itertools
import struct
import zlib

import numpy as np
from safetensors.numpy import load_file

STEPS = [(0, -1), (-1, 0), (-1, -1), (-1, 1), (0, -2), (-2, 0), (-1, -2), (-1, 2), (-2, -1), (-2, 1), (-2, -2), (-2, 2)]


def rounded(x):
    return np.rint(x).astype(np.int64)


def join(*parts):
    return np.concatenate([np.ravel(part) for part in parts])


def lim(x, m=2**17 - 1):
    return np.clip(x, -m, m)


def shift(x, b):
    return (x + 2 ** (b - 1)) >> b


def log(x):
    n = rounded(np.floor(np.log2(x)))
    f = (256 * x >> n) - 256
    return shift(45426 * (n - 8) + rounded(65536 * np.log(1 + (f + 0.5) / 256)), 8)


def grow(x, t):
    u = shift(5909 * np.clip(t, -3072, 2048), 12)
    return lim(shift(x * rounded(4096 * 2 ** (u % 256 / 256)), 12 - (u >> 8)))


def weigh(w, x):
    return shift(lim(w, 4095) * x, 10)


def clip(x):
    x = lim(x, 16384) / 256
    return rounded(256 * (x / 2 / np.sqrt(1 + x**2 / 16)))


def size(x):
    x = lim(x, 16384) / 256
    return rounded(256 * (np.log(x**2 + 0.1) / 2))


def sigmoid(x):
    return rounded((2**18 - 256) / (1 + np.exp(-lim(x, 3584) / 256)))


def norm(x):
    return lim(grow(x, (710 - log(1 + ((x >> 2) ** 2 // len(x)).sum())) >> 1), 2047)


def gate(p, q):
    return shift(lim(np.maximum(p, 0), 32767) * lim(q, 32767), 10)


def log_scale(s, r):
    return log(grow(s, r) + 13)


class Model:
    """The weights, with each layer prepared for integers."""

    def __init__(self, path):
        tensors = {name[4:]: value for name, value in load_file(path).items() if name.startswith("ema/")}
        digest = hashlib.sha256()
        for name, value in sorted(tensors.items()):
            digest.update(f"{name} {' '.join(map(str, value.shape))}\n".encode() + value.astype("<f4").tobytes())
        self.fingerprint = digest.digest()
        self.weights = {name: value.astype(np.float64) for name, value in tensors.items()}
        self.planes = 3 if "head/colour_2/kernel" in tensors else 1
        self.blocks = sum(name.endswith("/taps") for name in tensors)
        self.components = len(tensors["head/colour_0/kernel"]) // 3
        self.copying = min(2, self.components // 2)
        self.layers = {name[:-7]: self.prepare(name[:-7]) for name in tensors if name.endswith("/kernel")}

    def prepare(self, name):
        kernel = self.weights[f"{name}/kernel"]
        gain, p, k = np.ones(len(kernel)), self.planes, self.components
        if name.endswith("/dense"):
            gain[:p], gain[2 * p : 14 * p], gain[14 * p :] = 0.5, 0.6, 0.16
        if "/colour_" in name or "/project_" in name:
            gain[k : k + self.copying] = 0.1
        if "/project_" in name:
            gain[3 * k :] = 0.4
        kernel = kernel * gain[:, None] * (4 if "/project" in name else 1)
        bits = np.array([max(b for b in range(1, 17) if abs(rounded(2**b * row)).sum() <= 8192) for row in kernel])
        bias = self.weights.get(f"{name}/bias", 0) * gain
        return rounded(2 ** bits[:, None] * kernel), bits, lim(rounded(256 * bias))

    def __call__(self, name, x):
        kernel, bits, bias = self.layers[name]
        return lim(shift(kernel @ lim(x, 2047), bits) + bias)


class Pixel:
    """One pixel of a tile. `kept` holds what later pixels need, keyed by (name, row, column)."""

    def __init__(self, model, kept, row, column, columns):
        self.model, self.kept, self.row, self.column = model, kept, row, column
        x = model("stem", self.inputs(columns))
        for i in range(model.blocks):
            if i == 2 * model.blocks // 3:
                x = self.feedback(x)
            x = self.block(i, x)
        self.y = norm(x)
        centre, r = self.filter("head/filter", self.y)
        self.c, self.log_q = lim(centre + self.g), log_scale(self.s, r + (self.h >> 1))
        self.colours, self.p, self.e, self.m, self.told = [], [], [], [], []

    def keep(self, name, value):
        self.kept[name, self.row, self.column] = value

    def around(self, name, count, outside):
        return np.array([self.kept.get((name, self.row + i, self.column + j), outside) for i, j in STEPS[:count]])

    def inputs(self, columns):
        row, column, planes = self.row, self.column, self.model.planes
        stand_in = self.kept.get(("p", row - 1, column) if row else ("p", row, column - 1), [32640, 0, 0][:planes])
        n = self.around("p", 12, stand_in)
        self.a = a = (205 * (n[0] + n[1]) - 154 * n[2]) >> 8
        self.d = lim(n - a)  # (neighbours, planes)
        sizes = abs(self.around("e", 6, [2048, 512, 512][:planes]))
        self.s = s = [128, 64, 64][:planes] + shift(307 * (sizes.sum(0) + sizes[:2].sum(0)), 12)
        e = grow(self.around("e", 6, [0] * planes), -log(s))
        level = log(s) - [384, 0, 0][:planes], shift(a[0], 6) - 512, shift(a[1:], 5)
        v = np.cumsum(a)
        ends = 262144 // (1024 + np.maximum([v, 65280 - v], 0))
        flags = np.array([row == 0, row == 1, column == 0, column == 1, column == columns - 1, column == columns - 2])
        return join(clip(grow(self.d, -log(s))), clip(e), size(e), *level, ends, 256 * flags)

    def running_mean(self, name, x, side):
        count, neighbour = (self.column + 1, 0) if side == "left" else (self.row + 1, 1)
        before = self.around((name, side), 2, 0 * x)[neighbour]
        m = before + shift((16 * x - before) * rounded(4096 * 0.05 / (1 - 0.95 ** min(count, 128))), 12)
        self.keep((name, side), m)
        return shift(m, 4)

    def block(self, i, x):
        model, name = self.model, f"block_{i}"
        if i > 0:
            first, second, third = np.split(norm(x)[-3 * (len(x) // 4) :], 3)
            means = [self.running_mean((i, "first"), self.running_mean((i, "first"), first, "left"), "above")]
            if i % 2:
                means += [self.running_mean(i, second, "left"), self.running_mean(i, third, "above")]
            x = lim(x + model(f"{name}/means", join(*means)))
        y = norm(x)
        self.keep(name, y)
        taps = lim(rounded(1024 * model.weights[f"{name}/taps"]), 32767)
        z = shift((taps * np.vstack([self.around(name, 4, 0 * y), y])).sum(0), 10)
        return lim(x + model(f"{name}/project", gate(model(f"{name}/gate", z), model(f"{name}/value", y))))

    def filter(self, name, y):
        p = self.model.planes
        o, r, w, t = np.split(self.model(f"{name}/dense", y), [p, 2 * p, 14 * p])
        centre = grow(o, log(self.s)) + weigh(w.reshape(12, p), self.d).sum(0)
        centre[1:] += weigh(t.reshape(12, p - 1), self.d[:, :-1]).sum(0)
        return lim(centre), r

    def feedback(self, x):
        self.g, self.h = self.filter("feedback/guess", norm(x))
        errors = self.around("clip and size of f", 8, [0] * 2 * self.model.planes)
        return lim(x + self.model("feedback/tell", join(errors, clip(grow(self.g, -log(self.s))), self.h)))

    def cumulative(self):
        """F(0) to F(256) of the next colour."""
        model, n, k, copying = self.model, len(self.colours), self.model.components, self.model.copying
        outputs, couplings = np.split(model(f"head/colour_{n}", self.y), [3 * k])
        m, d = self.c[n], self.d[:4, n]
        if n > 0:
            hidden = model(f"head/expand_{n}", self.y) + model(f"head/tell_{n}", np.array(self.told))
            more, pulls = np.split(model(f"head/project_{n}", gate(*np.split(hidden, 2))), [3 * k])
            outputs = outputs + more
            m = lim(m + weigh(couplings, np.subtract(self.e, self.m)).sum() + weigh(pulls, d - m).sum())
        self.m.append(m)
        logits, offsets, log_scales = np.split(outputs, 3)
        base = self.a[n] + (256 * self.colours[-1] if n else 0)
        means = lim(base + join(d[:copying] + offsets[:copying], m + grow(offsets[copying:], self.log_q[n])))
        log_scales = np.maximum(log_scales + self.log_q[n] - 307 + 358 * np.arange(k) // max(k - 1, 1), -1024)
        logits[:copying] -= 512
        y = grow(32768, logits - logits.max())
        weights = 8192 * y // y.sum()
        weights[-1] = 8192 - weights[:-1].sum()
        v = np.arange(1, 256)
        return join(0, v + (sigmoid(grow(256 * v[:, None] - 128 - means, -log_scales)) @ weights >> 13), 2**18)

    def accept(self, colour):
        """Take the value of the next colour."""
        n = len(self.colours)
        self.p.append(256 * (colour - (self.colours[-1] if n else 0)))
        self.e.append(lim(self.p[n] - self.a[n]))
        self.colours.append(colour)
        error = grow(self.e[n] - self.m[n], -self.log_q[n])
        self.told += [clip(error), size(error), *size(grow(self.d[:4, n] - self.e[n], -self.log_q[n]))]
        if n == self.model.planes - 1:
            f = grow(self.e - self.g, -log_scale(self.s, self.h))
            self.keep("p", self.p)
            self.keep("e", self.e)
            self.keep("clip and size of f", join(clip(f), size(f)))


def decode_tile(model, data, rows, columns, channels):
    tile = np.zeros((rows, columns, channels), np.uint8)
    if len(data) in (channels, tile.size):
        return np.resize(np.frombuffer(data, np.uint8), tile.shape)
    stream, kept = io.BytesIO(data), {}
    states = [int.from_bytes(stream.read(4), "little") for _ in range(0, columns, 3)]
    for time in range(columns + 3 * (rows - 1)):
        places = [(row, time - 3 * row) for row in reversed(range(rows))]  # The lowest row has the first lane.
        pixels = [Pixel(model, kept, row, column, columns) for row, column in places if 0 <= column < columns]
        for n, pixel in itertools.product(range(model.planes), pixels):
            cumulative = pixel.cumulative().tolist()
            if n >= channels:
                pixel.accept(pixel.colours[0])
                continue
            x = states[pixel.column // 3]
            slot = x % 2**18
            v = next(v for v in range(256) if cumulative[v] <= slot < cumulative[v + 1])
            x = (cumulative[v + 1] - cumulative[v]) * (x // 2**18) + slot - cumulative[v]
            while x < 2**24:
                x = 256 * x + stream.read(1)[0]
            states[pixel.column // 3] = x
            tile[pixel.row, pixel.column, n] = v
            pixel.accept(v)
    assert not stream.read(), "bytes after the last value"
    assert set(states) == {2**24}, "the final states"
    return tile


def bands(length, most):
    count = -(-length // most)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def decode(content: bytes, model_path) -> np.ndarray:
    assert zlib.crc32(content[:-4]) == int.from_bytes(content[-4:], "little"), "the file's checksum"
    model, stream = Model(model_path), io.BytesIO(content[:-4])
    magic, version, rows, columns, channels, fingerprint, checksum = struct.unpack("<4sBHHB8sI", stream.read(22))
    assert (magic, version) == (b"\x89PXC", 1), "the format"
    assert fingerprint == model.fingerprint[:8], "the model's fingerprint"
    picture = np.zeros((rows, columns, max(channels, 1)), np.uint8)
    colours = 3 if channels >= 3 else 1
    parts = [slice(colours), slice(colours, None)] if channels in (2, 4) else [slice(colours)]
    for place in itertools.product(bands(rows, 1024), bands(columns, 384), parts):
        data = stream.read(int.from_bytes(stream.read(4), "little"))
        picture[place] = decode_tile(model, data, *picture[place].shape)
    assert not stream.read(), "bytes after the last tile"
    assert zlib.crc32(picture.tobytes()) == checksum, "the pixels' checksum"
    return picture if channels else picture[:, :, 0]
