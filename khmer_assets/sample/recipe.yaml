# The data and the tokenizer are made by `python -m scripts.khmer_sample`.
extends: ../recipe.yaml
sample: true

tokenizer:
  path: khmer_sp.model

sources:
  segmented: {path: segmented.txt, format: text, license: Generated; Apache-2.0}
  raw_text: {path: raw_text.jsonl, field: text, license: Generated; Apache-2.0}
  wiki_km: {path: wiki_km.jsonl, field: text, license: Generated; Apache-2.0}

sets:
  # At the real rate, so few rows would seldom include a short one.
  llada: {rows_per_shard: 24, val_documents: 100, short_rows: 0.1}
