# The most accurate recipe that we found for the paper's task. It leans on the compression
# shortcut, so read its JPEG 75 figure beside the clean one.
model: efficientnet_b0
image_size: 256
epochs: 8
batch_size: 32
lr: 0.001
optimizer: adamw
weight_decay: 0.05
schedule: cosine
warmup: 1
val_every: 2
degrade: false
