"""What is known about CIFAR-10 (Krizhevsky, 2009)."""

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
TRAIN_HASH = "47c6d7efc3f1900a1c980fcf012c350e20a4b56daa1518ba88b1cfc8510f320b"
TEST_HASH = "bbdbf8615c705dc6d25043d752f8ee23520f799ceb364f48cdaa4794420f60c4"
