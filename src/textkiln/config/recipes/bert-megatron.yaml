# BERT-large pretraining, with the settings of a Megatron-LM script (github.com/JoeyOhman/Megatron-LM).
objective: {kind: masked-lm}
model: {architecture: megatron-bert, layers: 24, width: 1024, heads: 16, positions: 512, dropout: 0.1}
max_length: 512
batch_size: 8192
steps: 500_000
seed: 1234
optimizer: {lr: 4e-4, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0.01, no_decay: [bias, LayerNorm, layer_norm, .ln.]}
schedule: {shape: linear, warmup_steps: 30_000, decay_steps: 500_000}
validation: {every_steps: 1000, examples: 8192}
log_every_steps: 100
