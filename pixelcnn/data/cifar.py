"""What is known about CIFAR-10 (Krizhevsky, 2009). `cifar10_keys.npy` has each image's key, training images first."""

from pixelcnn.data.split import Split

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
TRAIN_HASH = "47c6d7efc3f1900a1c980fcf012c350e20a4b56daa1518ba88b1cfc8510f320b"
TEST_HASH = "bbdbf8615c705dc6d25043d752f8ee23520f799ceb364f48cdaa4794420f60c4"


def is_a_split(images: Split) -> bool:
    return images.shape == (32, 32, 3) and len(images) in (10_000, 50_000) and images.hash in (TRAIN_HASH, TEST_HASH)
