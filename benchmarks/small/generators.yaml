corpora:
  summaries:
    files: ../shared/data/summaries_open/{source}_{split}.jsonl.gz
    columns: {source: text, target: summary}
  e2e:
    files: ../shared/data/e2e_nlg/pairs.csv
    language: en
    columns: {source: source, target: target}
    split: {valid: 0.05, test: 0.1}
tokenizers:
  many: {kind: bpe, corpora: [summaries], vocab_size: 5000, character_coverage: 0.995, sample_size: 2M}
runs:
  summariser:
    recipe: mt5-xlsum
    init_from: null
    data: [summaries]
    tokenizer: many
    model: {layers: 1, width: 96, heads: 4, dropout: 0}
    objective: {source_length: 64, target_length: 32}
    batch_size: 16
    steps: 600
    optimizer: {lr: 1e-2}
    schedule: {warmup_steps: 100}
    validation: {every_steps: 300, examples: 256}
  e2e:
    recipe: finetune-sweep
    data: [e2e]
    batch_size: 4
    optimizer: {lr: 1.5e-4}
    schedule: {warmup_steps: 4}
    model: {dropout: 0}
    validation: {examples: 8}
    evaluation: {test_examples: 32, samples: 0}
    generation: {beams: 1, max_length: 40, examples: 24}
    sweep:
      init_from: [openai-community/gpt2, facebook/bart-base, openai-community/openai-gpt, google-bert/bert-base-uncased]
      steps: [1, 20, 40]     # the first update has rate 0, so one step is the untuned model
    sweep_exclude:
      - {init_from: [openai-community/openai-gpt, google-bert/bert-base-uncased], steps: [1, 40]}
      - {init_from: [openai-community/gpt2, facebook/bart-base], steps: 20}
