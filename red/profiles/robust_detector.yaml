# The bundled robust model, trained on from that of release 0.2.0; see docs/robust-model.md.
model: robust-0.2.0.pt
align: true
keep_split: true
balance: false
binary: true
study: detector
draw_by: family
draw_weights:
  [openforensics=0,
   ffhq=6, stock=3.5, celebrity=3, in_the_wild=1.5, congress=0.8, video_frames=0.8, london=0.5,
   stylegan=6, gemini=3.5, gpt_image=3.5, stylegan2=2, flux=1.5, sd1=1.5, midjourney=0.8, sd2=0.6]
epochs: 1
max_samples: 5120
batch_size: 32
lr: 0.0005
optimizer: adamw
weight_decay: 0.05
schedule: cosine
warmup: 0.05
shift: 0.06
jitter: 0.08
disguise: 0.04
degrade_share: 0.12
adv_train: fast
eps: 2
alpha: 0.5
lambda_clean: 0
attack_samples: 64
calibrate: true
beside: bundled:detector
attack: false
explain_samples: 0
