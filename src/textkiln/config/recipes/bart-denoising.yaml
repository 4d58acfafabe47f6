# BART-base pretraining, with the settings of KBLab's fairseq script (github.com/kb-labb/kb_bart).
objective: {kind: denoising}
model: {architecture: bart, layers: 6, width: 768, heads: 12, positions: 1024, dropout: 0.1}
max_length: 1024
batch_size: 2048
steps: 500_000
seed: 1
optimizer: {lr: 4.5e-4, betas: [0.9, 0.98], eps: 1e-6, eps_before_bias_correction: true, weight_decay: 0.01}
schedule: {shape: linear, warmup_steps: 10_000, decay_steps: 500_000}
validation: {every_steps: 1000, examples: 2048}
log_every_steps: 10
