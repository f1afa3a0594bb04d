# The search for an adversarial recipe. Validation images only: run it with `red train`.
validation_only: true
image_size: 256
epochs: 12
batch_size: 64
optimizer: adamw
weight_decay: 0.05
schedule: cosine
warmup: 1
degrade: false
shift: 0.06
adv_train: fast
eps: 1
alpha: 0.25
eps_ramp: 4
lambda_clean: 0
val_every: 4
attack_samples: 256
runs:
  resnet18_bn_eval: {model: resnet18, lr: 0.001}
  resnet18_bn_train: {model: resnet18, lr: 0.001, bn_mode: train}
  b0_bn_eval: {model: efficientnet_b0, lr: 0.001}
  vit_tiny: {model: vit_tiny_patch16_224, lr: 0.0002}
  convnext: {model: convnext_tiny.fb_in22k_ft_in1k, lr: 0.0002}
  convnext_128px: {model: convnext_tiny.fb_in22k_ft_in1k, lr: 0.0002, image_size: 128}
  convnext_128px_eps2: &regularised
    model: convnext_tiny.fb_in22k_ft_in1k
    image_size: 128
    eps: 2
    alpha: 0.5
    epochs: 16
    batch_size: 128
    lr: 0.0003
    shift: 0.12
    jitter: 0.2
    drop_path: 0.2
    ema: 0.99
  convnext_128px_eps2_clean: {<<: *regularised, lambda_clean: 1}
  b0_eps2:
    model: efficientnet_b0
    eps: 2
    alpha: 0.5
    epochs: 24
    batch_size: 128
    lr: 0.002
    shift: 0.08
    drop_path: 0.2
    eps_ramp: 8
    val_every: 6
