# The quick start: a small BART learns to restore the language reference that comes with Python.
corpora:
  reference:
    files: example:python-reference   # for your own text, a path or glob such as data/*.jsonl.gz
    language: en
    split: {valid: 0.05, test: 0.05}

tokenizers:
  english: {kind: unigram, corpora: [reference], vocab_size: 1000}

runs:
  quick-start:
    recipe: bart-denoising
    data: [reference]
    tokenizer: english
    model: {layers: 2, width: 96, heads: 4, positions: 32, dropout: 0}
    objective: {mask_share: 0.15, shuffle_sentences: 0}
    max_length: 32
    batch_size: 32
    steps: 1500
    optimizer: {lr: 2e-3, clip_norm: 1}
    schedule: {warmup_steps: 100, decay_steps: 1500}
    validation: {every_steps: 250}
    checkpoint: {every_steps: 500}
