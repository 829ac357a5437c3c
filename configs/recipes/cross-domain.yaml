# cross-domain-cpu for one 16 GB GPU: more pixels and views, and then LoRA. It has not been run.
extends: cross-domain-cpu
model: {size: 224, tune: lora}
data: {views: 4, degrade: 0.5}
batch: {labeled: 32, unlabeled: 0}
optimizer: {lr: 2.0e-4, warmup: 100, schedule: cosine, clip: 1, average: 0.995}
train: {steps: 4000}
validation: {samples: 4096, keep: best}
