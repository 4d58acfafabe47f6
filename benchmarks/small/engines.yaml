corpora:
  novels: {files: ../shared/data/pretrain_en/*.jsonl.gz, language: en, split: {valid: 0.05, test: 0.03}}
tokenizers:
  en: {kind: unigram, corpora: [novels], vocab_size: 2000}
runs:
  bart:
    recipe: bart-denoising
    data: [novels]
    tokenizer: en
    model: {layers: 2, width: 96, heads: 4, positions: 128, dropout: 0}
    objective: {shuffle_sentences: 0}
    max_length: 128
    batch_size: 8
    steps: 1000
    optimizer: {lr: 2e-3, clip_norm: 1}
    schedule: {warmup_steps: 100, decay_steps: 1000}
    validation: {every_steps: 100, examples: 256}
    evaluation: {test_examples: 256}
    log_every_steps: 100
    sweep: {engine: [textkiln, fairseq]}
