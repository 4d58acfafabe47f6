# Fine-tuning an encoder on labelled text, with settings that are common for BERT.
objective: {kind: classification}
max_length: 128
batch_size: 32
epochs: 3
optimizer: {lr: 3e-5, weight_decay: 0.01, no_decay: [bias, LayerNorm, layer_norm, .ln.], clip_norm: 1}
schedule: {shape: linear, warmup_steps: 20}
validation: {examples: 4096}
log_every_steps: 10
