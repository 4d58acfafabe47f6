# A classifier of noised text, with the settings of github.com/kuleshov-group/discrete-diffusion-guidance.
objective: {kind: noisy-classification, noise: absorbing_state}
model: {architecture: diffusion-transformer, layers: 8, width: 512, heads: 8, dropout: 0.1}
max_length: 128
batch_size: 512
steps: 400_000
seed: 1
optimizer: {lr: 3e-4, clip_norm: 1}
schedule: {shape: cosine, warmup_steps: 1000, decay_steps: 400_000, start_lr: 1e-6, final_lr: 3e-6}
validation: {examples: 65_536}
checkpoint: {keep_best: cross_entropy, export_best: true}
log_every_steps: 10
