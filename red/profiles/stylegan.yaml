# A StyleGAN detector that survives reposting.
model: efficientnet_b0
image_size: 256
epochs: 40
batch_size: 64
lr: 0.001
optimizer: adamw
weight_decay: 0.05
schedule: cosine
warmup: 1
drop_path: 0.2
shift: 0.08
jitter: 0.1
val_every: 4
select: loss
