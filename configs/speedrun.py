"""Our best guess at 2.92 bits/dim on CIFAR-10 in one hour on one H100. No GPU has run it.

    python train.py --config=speedrun

It has three resolutions, since published networks with a small receptive field stop above 3.0. docs/results.md
estimates its time.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        prediction="relative",
        n_feature=128,
        dropout_rate=0.3,
        precision="mixed",
        batch_size=256,
        num_epochs=160,
        optimizer="muon_all",
        learning_rate=0.003,
        weight_decay=0.15,
        schedule="linear",
        warmup_steps=200,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        polyak_decay=0.999,
        eval_every_steps=3900,
        checkpoint_every_steps=3900,
        sample_every_steps=31200,
    )
