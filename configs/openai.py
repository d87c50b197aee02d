"""OpenAI's recipe: 16 images on each of 8 GPUs.

    python train.py --config=openai

They published 2.92 bits/dim, after about 5 days on eight Titan X cards. It has not been run here.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        batch_size=128,
        num_epochs=5000,
        # Their epsilon is inside the root, and is for nats summed over the batch.
        epsilon=0.0,
        epsilon_root=1e-8 / (128 * 3072 * 0.6931471805599453) ** 2,
    )
