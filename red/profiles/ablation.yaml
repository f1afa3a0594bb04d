# The terms of equation 4, one at a time, on a small model.
model: efficientnet_b0
image_size: 128
epochs: 4
batch_size: 32
lr: 0.001
optimizer: adamw
weight_decay: 0.05
schedule: cosine
warmup: 0.3
degrade: false
adv_train: fast
eps: 1
alpha: 0.25
eps_ramp: 2
val_every: 4
attack_samples: 512
sweep: 1
explain_samples: 0
runs:
  ce: {adv_train: none, eps_ramp: 0}
  adv: {lambda_clean: 0}
  ce_adv: {}
  ce_adv_cons: {lambda_cons: 4}
  adv_dropout: {lambda_clean: 0, adv_dropout: 0.01}
  adv_distilled: {lambda_clean: 0, teacher: ce/best.pt}
