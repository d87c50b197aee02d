"""A small model on CIFAR-10.

    python train.py --config=small

It takes under half an hour on 2 cores. docs/results.md has its score.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        n_resnet=1,
        n_feature=32,
        n_logistic_mix=5,
        dropout_rate=0.0,
        batch_size=16,
        num_steps=3000,
        learning_rate=0.005,
        schedule="cosine",
        warmup_steps=100,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        eval_every_steps=1500,
        checkpoint_every_steps=500,
    )
