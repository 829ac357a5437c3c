description: Three FaceForensics++ methods labelled; the fourth is the unlabelled data and the test (Tables 9 and 10).
shards:
  ffpp: # FaceForensics++
domains: {DF: Deepfakes, F2F: Face2Face, FS: FaceSwap, NT: NeuralTextures}
backbones: [resnext50_32x4d, wide_resnet50_2]
test_samples: 150000
settings:
  pretrain.steps: 1000
  train.steps: 5000
  finetune.steps: 1000
  validation.keep: best
  data.labeled_samples: 200000
  data.unlabeled_samples: 180000
methods: {supervised: , mpl: }
cases:
  all but DF:
    labeled: {shards: ffpp, domains: [F2F, FS, NT]}
    unlabeled: {shards: ffpp, domains: DF}
    tests:
      held out: {shards: ffpp, domains: DF}
      other three: {shards: ffpp, domains: [F2F, FS, NT]}
  all but F2F:
    labeled: {shards: ffpp, domains: [DF, FS, NT]}
    unlabeled: {shards: ffpp, domains: F2F}
    tests:
      held out: {shards: ffpp, domains: F2F}
      other three: {shards: ffpp, domains: [DF, FS, NT]}
  all but FS:
    labeled: {shards: ffpp, domains: [DF, F2F, NT]}
    unlabeled: {shards: ffpp, domains: FS}
    tests:
      held out: {shards: ffpp, domains: FS}
      other three: {shards: ffpp, domains: [DF, F2F, NT]}
  all but NT:
    labeled: {shards: ffpp, domains: [DF, F2F, FS]}
    unlabeled: {shards: ffpp, domains: NT}
    tests:
      held out: {shards: ffpp, domains: NT}
      other three: {shards: ffpp, domains: [DF, F2F, FS]}
# Accuracy and "AUC" in percent, from Moon, Ok and Lee (2024), CC BY 4.0. Their AUC is balanced accuracy.
paper:
  resnext50_32x4d:
    all but DF: {held out: {supervised: [63.33, 63.32], mpl: [66.23, 66.22]}}
    all but F2F: {held out: {supervised: [57.35, 57.39], mpl: [58.04, 58.08]}}
    all but FS: {held out: {supervised: [50.69, 50.53], mpl: [51.81, 51.54]}}
    all but NT: {held out: {supervised: [53.63, 53.05], mpl: [53.89, 53.06]}}
  wide_resnet50_2:
    all but DF: {held out: {supervised: [63.17, 63.14], mpl: [66.03, 66.00]}}
    all but F2F: {held out: {supervised: [56.86, 56.87], mpl: [57.60, 57.60]}}
    all but FS: {held out: {supervised: [48.37, 47.74], mpl: [52.86, 51.13]}}
    all but NT: {held out: {supervised: [54.22, 53.43], mpl: [53.92, 51.96]}}
