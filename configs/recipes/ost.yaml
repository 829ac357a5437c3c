# Meta-training for test-time adaptation, at the settings of Chen et al. (2022). Score it with --ost.
method: {name: ost, inner_lr: 5.0e-4, inner_steps: 1, second_order: true}
model: {backbone: legacy_xception, size: 256, classifier: cosine}
batch: {labeled: 20, unlabeled: 0}
optimizer: {lr: 2.0e-4}
train: {steps: 10000} # the paper gives no step count
validation: {samples: 1024}
