corpora:
  novels: {files: ../shared/data/pretrain_sv/*.jsonl.gz, language: sv, split: {valid: 0.05, test: 0.03}}
  reviews:
    files: ../shared/data/amazon_polarity/reviews.csv.gz
    columns: {text: content, label: label}
    split: {valid: 0.08, test: 0.12}
tokenizers:
  sv: {kind: wordpiece, corpora: [novels], vocab_size: 2000, split_digits: true}
  en: {kind: wordpiece, corpora: [reviews], vocab_size: 3000, lowercase: true}
runs:
  diffusion:
    recipe: diffusion-classifier
    data: [reviews]
    tokenizer: en
    model: {layers: 1, width: 32, heads: 2, dropout: 0}
    batch_size: 32
    steps: 1000
    optimizer: {lr: 4e-3}
    schedule: {warmup_steps: 30, decay_steps: 1000}
    sweep: {objective.noise: [absorbing_state, uniform]}
  bert-sv: &bert
    recipe: bert-megatron
    data: [novels]
    tokenizer: sv
    model: {layers: 2, width: 64, heads: 2, dropout: 0}
    max_length: 64
    batch_size: 32
    steps: 1000
    optimizer: {lr: 3e-3}
    schedule: {warmup_steps: 50, decay_steps: 1000}
    validation: {every_steps: 250, examples: 512}
  bert-en:
    <<: *bert
    data: [reviews]
    tokenizer: en
    steps: 400
    schedule: {warmup_steps: 50, decay_steps: 400}
  sentiment:
    recipe: classify
    data: [reviews]
    epochs: 2
    optimizer: {lr: 1e-3}
    sweep: {init_from: [bert-en@50, bert-en@400]}
