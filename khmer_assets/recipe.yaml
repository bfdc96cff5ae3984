name: khmer
description: >-
  Khmer text for a masked-diffusion language model (LLaDA), segmented into words and packed into rows of
  512 tokens. The trainer adds the MASK token; no shard holds one.
seed: 0
refresh: "0 4 * * 1"

tokenizer:
  path: Panhapich/khmer-sp-8k
  file: khmer_sp.model

sources:
  segmented:
    path: hf://datasets/Panhapich/khmer-text-corpus/all_text_segmented.txt
    format: text
    license: See the upstream's card
  raw_text:
    path: hf://datasets/nphearum/khmer-raw-text-3M-v2
    split: train
    field: text
    license: See the upstream's card
  wiki_km:
    path: hf://datasets/wikimedia/wikipedia
    config: 20231101.km
    split: train
    field: text
    license: CC BY-SA 3.0 and GFDL

lanes:
  # Already segmented and shuffled. Its last lines are the validation split.
  original:
    source: segmented
    bos: false
    expected_tokens: 146100000
  extra:
    source: [raw_text, wiki_km]
    bos: false
    clean: khmer_assets.segmenter:clean
    expected_tokens: 261700000

sets:
  llada:
    layout: rows
    lanes: [original, extra]
    seq_len: 512
    rows_per_shard: 20000
    val_documents: 5000
    val_from: tail
    short_rows: 0.01
    max_unknown: 0.05  # the original keeps UNK, and raw text has foreign scripts

publish:
  license: other
  language: km
  tags: [khmer, masked-diffusion, llada]
