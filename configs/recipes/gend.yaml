# GenD (Yermakov et al. 2025): its backbone, losses and optimizer. It has not been run at this size.
method: {name: gend, alignment_weight: 0.1, uniformity_weight: 0.5}
model:
  backbone: vit_large_patch14_clip_quickgelu_224.openai
  size: 224
  tune: norms
  classifier: spherical
  checkpointing: true
data: {paired: true, augmentation: mild, degrade: 0.1}
batch: {labeled: 128, unlabeled: 0}
optimizer: {lr: 3.0e-4, schedule: cosine}
train: {steps: 10000} # about ten epochs over 32 frames of each training video of FaceForensics++
validation: {keep: best}
