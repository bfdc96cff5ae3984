# Zenyx: a 15-source SFT mixture, packed. docs/datasets/zenyx.md explains each choice.
name: zenyx
description: A pre-tokenized SFT mixture of 15 sources, packed into rows for a context of 2,048 tokens.
seed: 0
refresh: "0 4 * * 0"

tokenizer:
  path: Arko007/Zenyx-100M-Base
  fallback_template: chat_template.jinja

sources:
  smoltalk:
    path: hf://datasets/HuggingFaceTB/smoltalk
    config: all
    split: train
    field: messages
    license: Apache-2.0 for its own subsets; the others keep their terms
  tulu3:
    path: hf://datasets/allenai/tulu-3-sft-mixture
    split: train
    field: messages
    license: ODC-By 1.0; subsets have their own terms, some of them non-commercial
  mot_science:
    path: hf://datasets/open-r1/Mixture-of-Thoughts
    config: science
    split: train
    field: messages
    license: &card See the upstream's card
  mot_math:
    path: hf://datasets/open-r1/Mixture-of-Thoughts
    config: math
    split: train
    field: messages
    license: *card
  math_sft:
    path: hf://datasets/nvidia/Nemotron-SFT-Math-v3/data/train.jsonl
    field: messages
    license: *card
  opc1_realuser:
    path: hf://datasets/OpenCoder-LLM/opc-sft-stage1
    config: realuser_instruct
    split: train
    columns: {prompt: instruction, response: output}
    license: MIT
  opc2_edu:
    path: hf://datasets/OpenCoder-LLM/opc-sft-stage2
    config: educational_instruct
    split: train
    columns: {prompt: instruction, response: output}
    ignore: [testcase]
    license: MIT
  # The columns of these three are not known, so they are detected.
  zenyx_synth: {path: hf://datasets/Arko007/zenyx-v3-synthetic-sft-v4, split: train, license: *card}
  arith_sagheer: {path: hf://datasets/SagheerLab/Arithmetic-Reasoning, split: train, license: *card}
  cardano: {path: hf://datasets/decimalist/cardano, split: train, license: *card}
  # A count is an upper bound: a generator runs only as far as its share needs.
  arith_levels:
    generator: zenyx_assets.generators:arith_levels
    count: 2000000
    license: &generated Apache-2.0 (generated text)
  arith_multi_mixed: {generator: "zenyx_assets.generators:arith_multi_mixed", count: 2000000, license: *generated}
  hierarchy: {generator: "zenyx_assets.generators:hierarchy", count: 2000000, license: *generated}
  tool_calc: {generator: "zenyx_assets.generators:tool_calc", count: 2000000, license: *generated}
  identity:
    generator:
      function: zenyx_assets.generators:identity
      options: {name: Zenyx-Mini, nickname: Nini}
    count: 200000
    license: *generated

lanes:
  # The tokenizer's own template may have no place for tool calls, reasoning or system prompts. The original trains
  # them, so they are then written as text.
  smoltalk: &inline {unsupported: inline}
  tulu3: *inline
  mot_science: *inline
  mot_math: *inline
  math_sft: *inline
  tool_calc: *inline
  identity: *inline
  # If their columns are not those of conversations, the build must stop, not train on them as text.
  zenyx_synth: &chat {kind: chat, unsupported: inline}
  arith_sagheer: *chat
  cardano: *chat

sets:
  sft:
    layout: packed
    effort: {none: 0, low: 1, medium: 1000, high: 4000}  # by characters of reasoning
    seq_len: 2049
    rows: 149571
    rows_per_shard: 8192
    max_epochs: 4
    long: cut
    mix:
      smoltalk: 0.26
      tulu3: 0.15
      mot_science: 0.10
      arith_levels: 0.09
      arith_multi_mixed: 0.07
      hierarchy: 0.05
      math_sft: 0.05
      opc1_realuser: 0.05
      zenyx_synth: 0.04
      arith_sagheer: 0.04
      tool_calc: 0.03
      mot_math: 0.02
      opc2_edu: 0.02
      cardano: 0.02
      identity: 0.01

publish:
  license: apache-2.0
  language: [en]
  tags: [sft, packed]
