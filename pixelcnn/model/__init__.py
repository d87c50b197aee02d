"""The network and its likelihood: pure functions and Linen modules, with no files or flags."""

from pixelcnn.model.distribution import Distribution
from pixelcnn.model.logistic_mixture import bits_per_dim, log_likelihood
from pixelcnn.model.unet import PixelCNN

__all__ = ["Distribution", "PixelCNN", "bits_per_dim", "log_likelihood"]
