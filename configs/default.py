"""OpenAI's network, at the Flax example's batch size and length.

    python train.py

280,800 steps: days on accelerators. Each half has a published 2.92 bits/dim; this pairing has none yet.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config()
