"""The recipe of `cifar10-large`, which reaches 2.92 bits/dim on a CPU: whole images, no flips and no labels.

    python train.py --config=record

It takes 7.5e15 FLOP. On a processor with no bfloat16 instructions, add --precision=fp32. The rate is constant until the
cool-down, so the run can be made longer.
"""

from pixelcnn.config import ConfigDict, default_config


def get_config() -> ConfigDict:
    return default_config(
        network="lean",
        n_resnet=10,
        n_feature=224,
        n_logistic_mix=8,
        coarse_levels=2,
        block_grid=True,
        attention_layers=4,
        dropout_rate=0.0,
        precision="bf16",
        batch_size=32,
        microbatch_size=1,
        num_steps=8500,
        optimizer="muon_all",
        learning_rate=0.004,
        weight_decay=0.08,
        schedule="constant",
        warmup_steps=100,
        cooldown_steps=3000,
        beta1=0.9,
        beta2=0.99,
        clip_norm=1.0,
        polyak_decay=0.998,
        validation_examples=1000,
        log_every_steps=25,
        eval_every_steps=4000,
        sample_every_steps=0,
        checkpoint_every_steps=1000,
        keep_every_steps=1000,
    )
