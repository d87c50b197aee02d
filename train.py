"""Train PixelCNN++: the same program as `pixelcnn train`."""

import sys

from pixelcnn.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
