"""A tiny model on built-in photographs. It needs no download.

    python train.py --config=quick

About 2 minutes on 2 cores, to about 4 bits/dim.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        dataset="photos",
        n_resnet=1,
        n_feature=16,
        n_logistic_mix=3,
        dropout_rate=0.0,
        batch_size=16,
        num_steps=400,
        learning_rate=0.01,
        warmup_steps=20,
        lr_decay=0.995,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        log_every_steps=25,
        eval_every_steps=100,
        checkpoint_every_steps=200,
    )
