"""The default network in half the steps: Muon, warm-up, linear decay and clipping, in `mixed`.

    python train.py --config=fast

140,400 steps. It beat the default recipe in short runs of a small model, and is untried at full size.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        precision="mixed",
        optimizer="muon",
        learning_rate=0.005,
        schedule="linear",
        warmup_steps=50,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        num_epochs=900,
    )
