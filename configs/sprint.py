"""The U-Net's best CIFAR-10 score in 15 minutes on 2 cores, from launch to exit.

    python train.py --config=sprint

docs/results.md has its score.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        prediction="relative",
        n_resolutions=1,
        n_resnet=1,
        n_feature=40,
        n_logistic_mix=8,
        dropout_rate=0.0,
        crop_size=24,
        batch_size=8,
        num_steps=4000,
        optimizer="muon_all",
        learning_rate=0.008,
        weight_decay=0.3,
        schedule="linear",
        warmup_steps=20,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        polyak_decay=0.0,
        log_every_steps=200,
        eval_every_steps=4000,
        checkpoint_every_steps=1000,
    )
