# Every result on the paper's data; docs/results.md has the command.
data: kaggle:xhlulu/140k-real-and-fake-faces/versions/2
keep_split: false
runs:
  xception: {profile: paper, model: xception}
  xception_scratch: {profile: paper, model: xception_scratch}
  resnet50: {profile: paper, model: resnet50, thorough: true, compare: true}
  vit_b16: {profile: paper, model: vit_b16}
  vit_ti16: {profile: paper, model: vit_tiny_patch16_224}
  spread:
    runs:
      resnet50: {profile: paper, study: spread, model: resnet50, seeds: [43, 44], attack: false, explain_samples: 0}
  vit_b16_warmup:
    profile: paper
    study: vit
    validation_only: true
    model: vit_b16
    epochs: 2
    lr: 0.00005
    warmup: 0.3
    schedule: cosine
    val_every: 2
  search: {profile: search, study: search}
  robust: {profile: robust, study: robust, compare: true}
  robust_thorough:
    profile: robust
    study: robust
    model: robust/best.pt
    epochs: 0
    thorough: true
    sweep: [1, 2, 8]
    explain_samples: 0
  stylegan_only: {profile: stylegan, study: stylegan, compare: true, explain_samples: 0, attack: false}
  dropout:
    profile: ablation
    study: dropout
    validation_only: true
    lambda_clean: 0
    runs:
      dropout_128: {adv_dropout: 0.1}
      dropout_12: {adv_dropout: 0.01}
  ablation: {profile: ablation, study: ablation}
  streams: {profile: streams, study: streams}
  best: {profile: best, study: best, attack_samples: 300}
  blend_masks:
    profile: best
    study: fidelity
    model: best/best.pt
    epochs: 3
    warmup: 0.2
    val_every: 3
    blends: 0.8
    lambda_mask: 0.2
    attack: false
