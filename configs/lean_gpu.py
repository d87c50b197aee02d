"""Our best attempt at 2.85 bits/dim on CIFAR-10 in 20 minutes on one H100, with no augmentation. No GPU has run it.

    python train.py --config=lean_gpu

It is the network of `record`, made larger, with a width that is a multiple of the tensor cores' tiles. docs/results.md
predicts its score.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        network="lean",
        n_resnet=12,
        n_feature=384,
        n_logistic_mix=8,
        coarse_levels=2,
        block_grid=True,
        attention_layers=4,
        dropout_rate=0.1,
        precision="mixed",
        batch_size=128,
        num_steps=7200,
        optimizer="muon_all",
        learning_rate=0.004,
        weight_decay=0.25,
        schedule="linear",
        warmup_steps=200,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        polyak_decay=0.0,
        eval_every_steps=3600,
        checkpoint_every_steps=1800,
        sample_every_steps=0,
    )
