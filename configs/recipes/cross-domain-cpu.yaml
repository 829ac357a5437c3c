# The probe on CLIP ViT-L/14. In twenty minutes on two cores, a larger backbone gains more than tuning a smaller one.
extends: probe
model:
  backbone: vit_large_patch14_clip_quickgelu_224.openai
  size: 168
  readouts: [mouth-12, eyes-15, centre-17]
probe: {ridge: 1}
