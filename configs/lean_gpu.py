"""Our best attempt at 2.92 bits/dim on CIFAR-10 in 20 minutes on one H100, with no augmentation. No GPU has run it.

    python train.py --config=lean_gpu

It is the relative U-Net, and not the lean network. docs/learning.md says why, and predicts its score.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        prediction="relative",
        n_resnet=4,
        n_feature=128,
        dropout_rate=0.3,
        precision="mixed",
        batch_size=128,
        num_steps=19500,
        optimizer="muon_all",
        learning_rate=0.003,
        weight_decay=0.2,
        schedule="linear",
        warmup_steps=200,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        polyak_decay=0.999,
        eval_every_steps=3900,
        checkpoint_every_steps=3900,
        sample_every_steps=0,
    )
