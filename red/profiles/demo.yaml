# The paper's three architectures, shrunk, from random weights, on faces that the code draws.
data: demo
model: [xception, resnet50, vit_b16]
small: true
pretrained: false
image_size: 96
epochs: 6
batch_size: 16
lr: 0.001
degrade: false
explain_samples: 16
compare: true
