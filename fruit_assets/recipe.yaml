# Fruit: pretraining and SFT lanes for a GLM model. docs/datasets/fruit.md explains each choice.
name: fruit
description: Pre-tokenized pretraining and SFT lanes for a model with GLM-5.2's tokenizer.
seed: 0
refresh: "0 3 * * 0"

tokenizer:
  path: zai-org/GLM-5.2-FP8
  eos: <|endoftext|>
  vocab_size: 154880
  template_options: {enable_thinking: false}

sources:
  regen:
    path: hf://datasets/mgoin/open-perfectblend-glm5.2-regen
    split: train
    field: conversations
    ignore: [control_tokens]  # the text lane keeps `<think>` as characters
    license: See the upstream's card; the replies are GLM-5.2's
  magpie:
    path: hf://datasets/mgoin/GLM-5.2-FP8-magpie-ultrachat
    split: train
    field: conversations
    ignore: [control_tokens, finish_reason]  # only fine-tuning leaves out replies that were cut off
    license: See the upstream's card; the replies are GLM-5.2's
  fineweb_edu:
    path: hf://datasets/HuggingFaceFW/fineweb-edu
    config: sample-10BT
    split: train
    field: text
    license: ODC-By 1.0, and Common Crawl's terms of use
  wiki_en:
    path: hf://datasets/wikimedia/wikipedia
    config: 20231101.en
    split: train
    field: text
    license: CC BY-SA 3.0 and GFDL
  wiki_zh:
    path: hf://datasets/wikimedia/wikipedia
    config: 20231101.zh
    split: train
    field: text
    license: CC BY-SA 3.0 and GFDL
  tinystories:
    path: hf://datasets/roneneldan/TinyStories
    split: train
    field: text
    license: CDLA-Sharing-1.0
  reap_calib:
    path: hf://brandonmusic/GLM-5.2-EXL3-TR3-3.0bpw/calibration_encoder/calibration/reap_recall_calib.jsonl
    field: text
    license: See the upstream's card
  spdx:
    loader:
      function: fruit_assets.spdx:licenses
      # MIT must be trained: recall of it is compared with recall of the held-out Apache-2.0.
      options: {tag: v3.27.0, leave_out: [Apache-2.0], first: [MIT]}
    field: text
    license: Each text's own terms; from the SPDX License List
  code:
    path: hf://datasets/bigcode/the-stack-smol
    split: train
    field: content
    license: Each file's own licence, and The Stack's terms of use
  aider:
    # Absent unless SHARDMILL_AIDER_RUNS, or the option `runs`, names an Aider benchmark tree.
    loader: fruit_assets.aider:trajectories
    field: conversations
    optional: true
    copy_to: sft/sft-aider.jsonl
    license: The exercises are Exercism's (MIT); the replies are the benchmarked model's
    notice: >-
      This release holds solved exercises of the Aider benchmark, which come from Exercism.
      The Aider and Exercism scores of a model trained on it are contaminated.

lanes:
  glm_regen: {source: regen, kind: text, expected_tokens: 4097644506}
  glm_magpie: {source: magpie, kind: text, expected_tokens: 634096729}
  fineweb_edu: {max_tokens: 1500000000}
  wiki_en: {max_tokens: 500000000}
  wiki_zh: {max_tokens: 200000000}
  tinystories: {expected_tokens: 451112884}
  # This lane and `spdx` are small, so a rehearsal takes them whole: a scaled cap would be less than a document.
  reap_calib: {transform: "fruit_assets.reap:as_text"}
  code:
    max_tokens: 150000000
    withhold: The upstream is gated, and each file has a licence of its own.
  sft_regen:
    source: regen
    kind: chat
    reasoning: strip
    where: {finish_reason: [stop, null]}
    max_tokens: 210000000
  sft_magpie:
    source: magpie
    kind: chat
    reasoning: strip
    where: {finish_reason: [stop, null]}
    max_tokens: 90000000
  sft_aider: {source: aider, kind: chat, reasoning: strip}
  replay_fineweb: {link: fineweb_edu}
  replay_wiki: {link: wiki_en}

held_out:
  apache_2:
    loader:
      function: fruit_assets.spdx:licenses
      options: {tag: v3.27.0, only: [Apache-2.0]}
    field: text

sets:
  pretrain:
    layout: flat
    val_tokens: 262144
    val_from: tail
    seq_len: 4096
    exclude_validation_of: sft
    mix:
      glm_regen: 0.30
      glm_magpie: 0.15
      fineweb_edu: 0.20
      wiki_en: 0.07
      wiki_zh: 0.03
      tinystories: 0.08
      reap_calib: 0.07
      spdx: 0.07
      code: 0.03
  sft:
    layout: flat
    folder: sft
    val_tokens: 262144
    val_from: tail
    seq_len: 4096
    long: cut  # a conversation stays whole in its file, and a window ends where it ends
    # One pass over the two chat lanes. The default, the set's size, would count all of the replay lanes.
    train_tokens: 330000000
    mix:
      sft_regen: 0.65
      sft_magpie: 0.25
      replay_fineweb: 0.07
      replay_wiki: 0.03
      sft_aider: 0.05  # when it is there, the others share 0.95

publish:
  license: other
  language: [en, zh]
  tags: [pretokenized, glm]
