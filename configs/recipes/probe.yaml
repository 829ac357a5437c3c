# A head in closed form on the middle blocks of a frozen CLIP: minutes on two cores, and nothing to tune.
method: {name: supervised}
model:
  backbone: vit_base_patch16_clip_quickgelu_224.openai
  size: 192
  readouts: [centre-7, centre-8, mean-8, mean-10]
  classifier: mixture
  tune: head
data: {views: 2, augmentation: mild, degrade: 1, paired: true}
probe: {fit: true}
pretrain: {steps: 0} # explicit, so that a protocol's step counts do not apply
train: {steps: 0}
finetune: {steps: 0}
validation: {samples: 1024}
