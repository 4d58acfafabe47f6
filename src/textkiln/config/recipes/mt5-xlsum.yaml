# Multilingual summarisation, with the settings of XL-Sum's script (github.com/csebuetnlp/xl-sum).
init_from: google/mt5-base
objective: {kind: text-to-text, source_length: 512, target_length: 84, label_smoothing: 0.1}
model: {architecture: mt5, layers: 12, width: 768, heads: 12, dropout: 0.1}
order: by-source
source_temperature: 0.5
max_length: 512
batch_size: 256
steps: 50_000
seed: 1234
# The script's multiplier of 1 gives this peak: 1 / sqrt(768 * 5000).
optimizer: {kind: adafactor, lr: 5.103103630798288e-4, weight_decay: 0.01, no_decay: [bias, LayerNorm.weight], clip_norm: 1}
schedule: {shape: inverse-sqrt, warmup_steps: 5000}
validation: {every_steps: 2500, examples: 4096}
generation: {beams: 4, length_penalty: 0.6, no_repeat_ngram: 2}
scoring: {metrics: [rouge]}
log_every_steps: 100
