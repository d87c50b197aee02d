"""The retired Flax example's network, initialisation and recipe.

    python train.py --config=flax_example

It published its score (docs/results.md) after 38 hours on eight V100s. It has not been run here.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        variant="flax_example",
        batch_size=320,
        num_epochs=1800,
    )
