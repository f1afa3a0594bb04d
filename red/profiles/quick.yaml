# A short recipe; `red bench --to-accuracy` times it against the paper's ResNet-50 recipe.
model: efficientnet_b0
image_size: 256
epochs: 2
max_samples: 2400
batch_size: 16
lr: 0.0007
optimizer: adamw
schedule: cosine
warmup: 0.1
degrade: false
