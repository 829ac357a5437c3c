description: Three FaceForensics++ methods labelled, Celeb-DF unlabelled, and the fourth method never seen (Table 11).
shards:
  ffpp: # FaceForensics++
  celebdf:
domains: {DF: Deepfakes, F2F: Face2Face, FS: FaceSwap, NT: NeuralTextures}
backbones: resnet50
test_samples: 150000
settings:
  pretrain.steps: 1000
  train.steps: 5000
  finetune.steps: 1000
  validation.keep: best
  data.labeled_samples: 200000
  data.unlabeled_samples: 180000
methods: {supervised: , supcon: , supcon-mpl: }
cases:
  all but DF:
    labeled: {shards: ffpp, domains: [F2F, FS, NT]}
    unlabeled: {shards: celebdf}
    tests:
      held out: {shards: ffpp, domains: DF}
      other three: {shards: ffpp, domains: [F2F, FS, NT]}
  all but F2F:
    labeled: {shards: ffpp, domains: [DF, FS, NT]}
    unlabeled: {shards: celebdf}
    tests:
      held out: {shards: ffpp, domains: F2F}
      other three: {shards: ffpp, domains: [DF, FS, NT]}
  all but FS:
    labeled: {shards: ffpp, domains: [DF, F2F, NT]}
    unlabeled: {shards: celebdf}
    tests:
      held out: {shards: ffpp, domains: FS}
      other three: {shards: ffpp, domains: [DF, F2F, NT]}
  all but NT:
    labeled: {shards: ffpp, domains: [DF, F2F, FS]}
    unlabeled: {shards: celebdf}
    tests:
      held out: {shards: ffpp, domains: NT}
      other three: {shards: ffpp, domains: [DF, F2F, FS]}
# Accuracy and "AUC" in percent, from Moon, Ok and Lee (2024), CC BY 4.0. Their AUC is balanced accuracy.
paper:
  resnet50:
    all but DF:
      held out: {supervised: [64.24, 64.27], supcon: [62.88, 62.84], supcon-mpl: [64.60, 64.55]}
      other three: {supervised: [70.56, 71.36], supcon: [75.44, 75.52], supcon-mpl: [75.84, 76.00]}
    all but F2F:
      held out: {supervised: [55.76, 55.64], supcon: [56.61, 56.64], supcon-mpl: [58.74, 58.77]}
      other three: {supervised: [77.26, 76.89], supcon: [75.54, 75.54], supcon-mpl: [78.11, 78.28]}
    all but FS:
      held out: {supervised: [54.47, 52.07], supcon: [55.75, 53.68], supcon-mpl: [55.72, 53.41]}
      other three: {supervised: [75.99, 75.87], supcon: [76.02, 75.88], supcon-mpl: [77.22, 77.12]}
    all but NT:
      held out: {supervised: [56.71, 54.95], supcon: [56.58, 54.31], supcon-mpl: [56.76, 54.02]}
      other three: {supervised: [77.39, 77.41], supcon: [79.09, 79.26], supcon-mpl: [81.22, 81.32]}
