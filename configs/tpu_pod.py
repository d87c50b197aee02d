"""The default recipe on a pod whose number of devices divides 320.

    python scripts/tpu.py run NAME --zone=ZONE --spot -- --config=tpu_pod --workdir=gs://BUCKET/RUN

It aims at 2.92 bits/dim, and has not been run on a TPU.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        platform="tpu",
        precision="mixed",
        log_every_steps=520,
        eval_every_steps=3120,
        checkpoint_every_steps=3120,
        checkpoint_every_minutes=5.0,
        keep_every_steps=31200,
    )
