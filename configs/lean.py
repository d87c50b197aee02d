"""The lean network on CIFAR-10, in 15 minutes on 2 cores from launch to exit. Its model can also compress pictures.

    python train.py --config=lean

docs/results.md has its score.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        network="lean",
        n_resnet=4,
        n_feature=96,
        n_logistic_mix=6,
        dropout_rate=0.0,
        batch_size=4,
        num_steps=7600,
        optimizer="muon_all",
        learning_rate=0.009,
        weight_decay=0.08,
        schedule="linear",
        warmup_steps=20,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        polyak_decay=0.0,
        log_every_steps=500,
        eval_every_steps=7600,
        sample_every_steps=0,
        checkpoint_every_steps=2000,
    )
