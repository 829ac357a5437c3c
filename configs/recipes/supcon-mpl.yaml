# The settings of Moon, Ok and Lee (2024), and of their release where the paper gives none.
method: {name: supcon-mpl, threshold: 0.95, temperature: 0.1}
model: {backbone: resnet50, size: 64}
batch: {labeled: 64, unlabeled: 448}
optimizer: {lr: 1.0e-4}
pretrain: {steps: 1000}
train: {steps: 5000}
finetune: {steps: 1000}
