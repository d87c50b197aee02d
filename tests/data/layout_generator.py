"""Seeded layouts of data, each with the splits and classes that its maker meant.

Every image is one grey value, which is its number. `test_released_readers.py` holds what releases made of these
layouts, so a change to what a seed gives needs those values made again, with that release.
"""

import dataclasses
import io
import itertools
import random
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
from PIL import Image

SPELLINGS = {
    "train": ["train", "Train", "TRAIN", "training"],
    "validation": ["val", "valid", "Validation", "dev"],
    "test": ["test", "Test", "testing", "eval"],
}
AFFIXES = ["{}", "{}", "{}", "{}_images", "seg_{}", "{}2017", "DIV2K_{}_HR", "{}Set", "{} data", "{}_32x32", "01-{}"]
CLASSES = [
    ["cat", "dog"],
    ["0", "1", "10"],
    ["contest", "medieval", "latest"],
    ["bus", "car", "train"],
    ["device", "oval", "strain", "valley"],
    ["with_mask", "without_mask"],
]
WRAPPERS = ["", "", "pets/", "archive/My Data/", "contest/", "train_test_split/", "images/"]


@dataclasses.dataclass
class Layout:
    """`truth` gives each split's images, with their classes. An `ordinary` layout must not be refused."""

    files: dict = dataclasses.field(default_factory=dict)
    truth: dict = dataclasses.field(default_factory=dict)
    ordinary: bool = True
    packing: str = "folder"
    numbers: itertools.count = dataclasses.field(default_factory=lambda: itertools.count(20))

    def new(self, split, name=None):
        """An image of that split; or, with None, one that is not data."""
        number = next(self.numbers)
        if split:
            self.truth.setdefault(split, {})[number] = name
        return np.full((4, 4), number, np.uint8)

    def picture(self, path, split, name=None):
        image = self.new(split, name)
        self.files[path.replace("#", f"{image[0, 0]:03d}")] = png(image)

    def expected(self):
        """A validation split serves as a test split that is missing."""
        if self.truth.keys() == {"train", "validation"}:
            return {"train": self.truth["train"], "test": self.truth["validation"]}
        return self.truth

    def write(self, root):
        """Gives the path to open."""
        if self.packing == "folder":
            return put(root / "data", self.files)
        name = "data.zip" if "zip" in self.packing else f"data.{self.packing}"
        spell = {"windows zip": lambda x: x.replace("/", "\\"), "dotted zip": lambda x: f"./{x}"}.get(self.packing, str)
        files = {spell(path): content for path, content in self.files.items()}
        return put(root, {name: zipped(files) if "zip" in name else tarred(files, self.packing[4:])}) / name


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def png(image):
    return written(lambda file: Image.fromarray(image).save(file, "PNG"))


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def zipped(files):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)

    return written(write)


def tarred(files, compression=""):
    def write(file):
        with tarfile.open(fileobj=file, mode=f"w:{compression}") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    return written(write)


def generate(seed):
    chance, layout = random.Random(seed), Layout()
    layout.packing = chance.choice(["folder"] * 4 + ["zip", "windows zip", "dotted zip", "tar", "tar.gz", "tar.bz2"])
    affix = chance.choice(AFFIXES)
    splits = chance.choice([["train", "test"], ["train", "validation"], ["train", "validation", "test"]])
    names = {split: affix.format(chance.choice(SPELLINGS[split])) for split in splits}
    chance.choice([_pictures] * 3 + [_no_splits, _arrays, _arrays, _parquet])(layout, names, chance)
    wrapper = chance.choice(WRAPPERS)
    layout.files = {wrapper + path: content for path, content in layout.files.items()}
    return layout


def _pictures(layout, names, chance):
    shapes = ["{s}/#", "{s}/{c}/#", "{s}/{c}/#", "{c}/{s}/#", "{s}/{s}/{c}/#", "{s}/{c}/images/#", "{s}/images/#"]
    shape = chance.choice([*shapes, "{s}_#", "{c}/{s}_#", "{s}/{c}/{c}_#"])
    classes = chance.choice(CLASSES) if "{c}" in shape else [None]
    for (split, folder), name in itertools.product(names.items(), classes):
        for _ in range(3 if split == "train" else 2):
            layout.picture(shape.format(s=folder, c=name) + ".png", split, name)
    if "{s}/" in shape:
        chance.choice([_nothing] * 4 + [_masks, _archive_for_each, _oddity, _oddity])(layout, names, chance, shape)


def _nothing(*_):
    pass


def _masks(layout, names, chance, shape):
    ways = [lambda x: f"ground_truth/{x}", lambda x: f"masks/{x}", lambda x: x.replace(".png", "_mask.png")]
    way = chance.choice([*ways, lambda x: x.replace("/images/", "/masks/")] if "/images/" in shape else ways)
    for path in list(layout.files):
        layout.picture(way(path), None)


def _archive_for_each(layout, names, chance, shape):
    if shape.startswith("{s}/"):
        cut = chance.choice([0, 1])
        inside = {x: {path: y for path, y in layout.files.items() if path.startswith(f"{x}/")} for x in names.values()}
        layout.files = {
            f"{folder}.zip": zipped({path.split("/", cut)[-1]: content for path, content in files.items()})
            for folder, files in inside.items()
        }


def _oddity(layout, names, chance, shape):
    """What may be refused. No image of it is of any split, so reading one as data is wrong."""
    layout.ordinary, (train, *_, held_out) = False, names.values()
    oddities = [
        ["preview.png"],
        ["unsorted/#.png", "unsorted/#.png"],
        ["test_hard/#.png", "test_easy/#.png"],
        [shape.format(s=f"{train}/val", c="cat") + ".png"],
        [f"{held_out}/old/train/cat/#.png"],
        ["trainval/#.png"],
        ["train2014/#.png", "val2014/#.png"],
        ["fold2/train/#.png", "fold2/test/#.png"],
    ]
    for path in chance.choice(oddities):
        layout.picture(path, None)


def _no_splits(layout, names, chance):
    shape = chance.choice(["{c}/#", "{c}/{c}_#", "{c}/images/#", "#", "contest_#", "ILSVRC2012_val_#"])
    for name in chance.choice(CLASSES) if "{c}" in shape else [None]:
        for _ in range(3):
            layout.picture(shape.format(c=name) + ".png", "train", name)


def _batch(layout, split):
    return np.stack([layout.new(split, str(label)) for label in (0, 1, 1)]), np.array([0, 1, 1])


def _arrays(layout, names, chance):
    def npz(arrays):
        return written(lambda file: np.savez(file, **arrays))

    def npy(array):
        return written(lambda file: np.save(file, array))

    x, y = chance.choice([("x", "y"), ("X", "Y"), ("images", "labels"), ("data", "targets")])
    form = chance.choice(["{r}_{s}", "{s}_{r}", "{s}-{r}", "faces-{s}-{r}"])
    way = chance.choice(["one", "matlab", "each array", "each split", "shards", "folders", "unnamed"])
    names = {split: name.replace("_images", "").replace(" data", "") for split, name in names.items()}
    arrays = {}
    for split, name in names.items():
        images, labels = _batch(layout, split)
        arrays |= {form.format(r=x, s=name): images, form.format(r=y, s=name): labels}
        if way in ("each split", "shards"):
            layout.files[f"{name}_1.npz"] = npz({x: images, y: labels})
        if way == "shards":
            layout.files[f"{name}_2.npz"] = npz(dict(zip((x, y), _batch(layout, split), strict=True)))
        if way == "folders":
            layout.files |= {f"{name}/{x}.npy": npy(images), f"{name}/{y}.npy": npy(labels)}
    if way in ("one", "each array") and chance.random() < 0.4:
        extra = chance.choice(["test_masks", "x_extra", f"x_{name}_noisy", "x_trainval"])
        arrays[extra], layout.ordinary = _batch(layout, None)[0], False
    if way == "one":
        layout.files["all.npz"] = npz(arrays)
    if way == "matlab":  # the images are counted along the last axis
        turned = {
            f"m{''.join(c if c.isalnum() else '_' for c in f'_{name}')}": np.moveaxis(array, 0, -1)
            for name, array in arrays.items()
        }
        layout.files["all.mat"], layout.ordinary = written(lambda file: scipy.io.savemat(file, turned)), False
    if way == "each array":
        layout.files = {f"{name}.npy": npy(array) for name, array in arrays.items()}
    if way == "unnamed":
        layout.files = {f"{name}.npz": npz({"arr_0": array}) for name, array in arrays.items()}


def _parquet(layout, names, chance):
    def table(splits, **more):
        batches = [_batch(layout, split) for split in splits]
        images = [{"bytes": png(image), "path": None} for images, _ in batches for image in images]
        content = pa.table({"image": images, "label": np.concatenate([labels for _, labels in batches]), **more})
        return written(lambda file: pq.write_table(content, file))

    form = chance.choice(["data/{s}-0000{i}-of-00002.parquet", "{s}/000{i}.parquet", "split={s}/part-{i}.parquet", ""])
    if not form:
        layout.files["all.parquet"] = table(names, split=[name for name in names.values() for _ in range(3)])
    for (split, name), i in itertools.product(names.items(), range(2) if form else ()):
        layout.files[form.format(s=name, i=i)] = table([split])
    if form and chance.random() < 0.25:
        other = chance.choice([f"{name}_hard", "unsupervised", "train_extra"])
        layout.files[form.format(s=other, i=0).replace("00002", "00001")], layout.ordinary = table([None]), False
