# SupCon-MPL for a few dozen videos, in under ten minutes on two cores.
extends: supcon-mpl
model: {backbone: resnet18}
batch: {labeled: 16, unlabeled: 48}
optimizer: {lr: 3.0e-4}
method: {student_from_teacher: true} # in so few steps, a newly initialized student may stay at chance
pretrain: {steps: 120}
train: {steps: 200}
finetune: {steps: 60}
validation: {every: 100}
checkpoint: {every: 100}
log: {every: 10}
