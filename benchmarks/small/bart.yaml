corpora:
  novels: {files: ../shared/data/pretrain_sv/*.jsonl.gz, language: sv, split: {valid: 0.05, test: 0.03}}
tokenizers:
  sv: {kind: unigram, corpora: [novels], vocab_size: 4000}
runs:
  bart-sv:
    recipe: bart-denoising
    data: {novels: 1}
    tokenizer: sv
    model: {layers: 2, width: 128, heads: 4, dropout: 0}
    max_length: 48
    batch_size: 32
    steps: 2000
    optimizer: {lr: 1.5e-3, clip_norm: 1}
    schedule: {warmup_steps: 150, decay_steps: 2000}
    validation: {every_steps: 500}
    resources: {ranks_per_node: 2}
