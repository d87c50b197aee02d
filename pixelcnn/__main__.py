"""`python -m pixelcnn`."""

from pixelcnn.cli import main

main()
