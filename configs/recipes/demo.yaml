# SupCon-MPL at toy size, for the synthetic corpus: minutes on two cores, with nothing to download.
extends: supcon-mpl
model: {backbone: test_resnet, pretrained: false}
batch: {labeled: 16, unlabeled: 48}
optimizer: {lr: 3.0e-3}
method: {threshold: 0.8, student_from_teacher: true}
pretrain: {steps: 150}
train: {steps: 250}
finetune: {steps: 60}
validation: {every: 50}
log: {every: 10}
