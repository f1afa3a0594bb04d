# Table 1 of the paper. docs/paper.md says what we chose where the paper is silent.
data: kaggle:xhlulu/140k-real-and-fake-faces/versions/2
keep_split: false  # the paper makes its own 70/15/15 split
model: [xception, resnet50, vit_b16]
image_size: 224
epochs: 10
batch_size: 32
lr: 0.0003
max_samples: 2000
adv_train: none
eps: 8
alpha: 2
pgd_steps: 5
seed: 42
degrade: false
normalisation: imagenet
