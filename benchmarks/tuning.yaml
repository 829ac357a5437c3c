description: What steps add to a probe, at a size where two cores can take them. It is judged on validation faces.
shards: {ffpp: , dfdc: }
split: val
seeds: [0]
settings:
  model: {size: 96, frozen_blocks: 5}
  data.degrade: 1
  batch: {labeled: 16, unlabeled: 0}
  optimizer: {lr: 6.0e-4, warmup: 10, schedule: cosine, clip: 1}
  train.steps: 150
methods:
  probe: {train.steps: 0, model.frozen_blocks: 0}
  norms: {recipe: probe, model.tune: norms, optimizer.lr: 1.5e-3}
  LoRA: {recipe: probe, model.tune: lora}
  LoRA, GenD's losses: {recipe: probe, model.tune: lora, method.name: gend}
  LoRA, weights averaged: {recipe: probe, model.tune: lora, optimizer.average: 0.98}
cases:
  all: {labeled: {shards: ffpp}, tests: {known: {shards: ffpp}, DFDC: {shards: dfdc}}}
