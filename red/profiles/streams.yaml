# Each stream alone, and each fusion of those checkpoints.
image_size: 256
epochs: 2
max_samples: 3000
batch_size: 16
lr: 0.0007
optimizer: adamw
schedule: cosine
warmup: 0.2
val_every: 2
degrade: false
attack: false
explain_samples: 0
runs:
  cnn: {model: efficientnet_b0}
  vit: {model: vit_tiny_patch16_224, lr: 0.0001}
  spectral: {model: spectral, lr: 0.003, epochs: 6}
  average: {model: &trained cnn/best.pt+vit/best.pt+spectral/best.pt, epochs: 0}
  concat: {model: *trained, fusion: concat, freeze: true, epochs: 1}
  attention: {model: *trained, fusion: attention, freeze: true, epochs: 1}
  joint: {model: efficientnet_b0+vit_tiny_patch16_224+spectral, fusion: attention, lr: 0.0003}
