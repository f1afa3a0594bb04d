# The bundled detector, trained on from that of release 0.2.0; see docs/model-card.md.
align: true
keep_split: true
balance: false
labels: [fake=generated]
study: detector
draw_by: family
draw_weights:
  [real=1.5, deepfake=0.3,
   ffhq=6, stock=3.5, celebrity=3, in_the_wild=2.5, congress=0.8, video_frames=0.8, london=0.5,
   stylegan=5.5, gemini=3, gpt_image=3, stylegan2=2, flux=1.5, sd1=1.5, midjourney=0.8, sd2=0.6]
batch_size: 16
optimizer: adamw
weight_decay: 0.05
head_lr: 0.002
ema: 0.99
shift: 0.08
jitter: 0.2
disguise: 0.15
degrade_share: 0.6
webp: 0.12
double_jpeg: 0.15
sharpening: 0.15
skin_smoothing: 0.08
blends: 0.15
self_blends: 0.35
lambda_local: 1.5
select: auc
freeze_stages: 3
epochs: 1
max_samples: 11200
runs:
  first_stage:
    model: detector-0.2.0.pt
    lr: 0.0005
    warmup: 0.05
    validation_only: true
  detector:
    model: first_stage/best.pt
    seed: 43
    lr: 0.0005
    schedule: cosine
    warmup: 0.03
    calibrate: true
    attack: false
