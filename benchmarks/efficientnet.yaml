# The baseline for time to accuracy: release 0.1.0's `cross-domain-cpu`, which tunes a whole EfficientNet-B0.
method: {name: supcon-mpl, student_from_teacher: true, threshold: 0.7}
model: {backbone: efficientnet_b0, size: 112}
data: {forgeries: 0.5, degrade: 0.5}
batch: {labeled: 8, unlabeled: 8}
optimizer: {lr: 1.0e-3, warmup: 5, schedule: cosine}
pretrain: {steps: 1000}
train: {steps: 80, lr: 2.0e-4}
finetune: {steps: 40, lr: 2.0e-4}
validation: {samples: 1024}
checkpoint: {every: 100}
