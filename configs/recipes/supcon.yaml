# Labeled data only: SupCon for the encoder, cross-entropy for the classifier.
extends: supcon-mpl
method: {name: supcon}
pretrain: {steps: 0}
finetune: {steps: 0}
