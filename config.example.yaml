# red train --config config.example.yaml
# Flags override this file, and this file overrides its profile. docs/settings.md lists every setting.
data: demo # a folder with real/ and fake/, a CSV manifest, kaggle:owner/slug or hf:owner/name
outdir: runs/example
model: resnet50 # xception, resnet50, vit_b16 or any timm name
image_size: 224

epochs: 10
batch_size: 32
lr: 0.0003
max_samples: 2000
num_workers: 0
seed: 42

adv_train: none # none, fgsm, pgd, mix or fast
eps: 8 # on the 0-255 scale, as is alpha
alpha: 2
pgd_steps: 5
eval_pgd_steps: 10
