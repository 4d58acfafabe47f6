# Fine-tuning any text generator, with the settings of a study of failure-analysis text (arxiv.org/abs/2210.17497).
objective: {kind: text-to-text}
model: {architecture: gpt2, layers: 12, width: 768, heads: 12}
max_length: 128
batch_size: 1
epochs: 5
seed: 42
optimizer: {lr: 5e-5, weight_decay: 0.05, no_decay: [bias, LayerNorm.weight], clip_norm: 1}
schedule: {shape: linear, warmup_steps: 100}
validation: {examples: 65_536}
generation: {sample: true, temperature: 1.9, top_k: 10, top_p: 0.95}
scoring: {metrics: [bleu, chrf, rouge, meteor, lese], lowercase: true}
log_every_steps: 100
