description: Older generators labelled; tested on them, on one of their time and on a later one (Table 12).
shards:
  ffpp: # FaceForensics++
  dfdc:
  celebdf:
  stylegan:
  celeba: # real faces to compare with StyleGAN's
domains: {DF: Deepfakes, F2F: Face2Face, FS: FaceSwap, NT: NeuralTextures, DFDC: DFDC, CDF: Celeb-DF}
backbones: resnet50
test_samples: 51200
settings:
  pretrain.steps: 1000
  train.steps: 5000
  finetune.steps: 1000
  validation.keep: best
  data.labeled_samples: 170000
methods: {supervised: , supcon: , mpl: , supcon-mpl: }
cases:
  first generation:
    labeled: {shards: [ffpp, dfdc, celebdf], domains: [DF, F2F, FS, DFDC, CDF]}
tests:
  known: {shards: [ffpp, dfdc, celebdf], domains: [DF, F2F, FS, DFDC, CDF]}
  NT: {shards: ffpp, domains: NT}
  StyleGAN: {shards: stylegan, reals: celeba}
# Accuracy in percent, from Moon, Ok and Lee (2024), CC BY 4.0.
paper:
  resnet50:
    first generation:
      known: {mpl: [79.82, null], supcon: [79.01, null], supcon-mpl: [81.40, null]}
      NT: {mpl: [56.53, null], supcon: [56.66, null], supcon-mpl: [57.85, null]}
      StyleGAN: {mpl: [43.16, null], supcon: [47.77, null], supcon-mpl: [51.90, null]}
