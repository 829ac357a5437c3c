description: One FaceForensics++ method for training, each of the four for testing (the paper's Tables 1 to 8).
shards:
  ffpp: # FaceForensics++
domains: {DF: Deepfakes, F2F: Face2Face, FS: FaceSwap, NT: NeuralTextures}
backbones: [efficientnet_b5, resnet50, resnet101, resnext50_32x4d]
test_samples: 150000
settings:
  pretrain.steps: 1000
  train.steps: 5000
  finetune.steps: 1000
  validation.keep: best
  data.labeled_samples: 600000
  data.unlabeled_samples: 600000
methods: {supervised: , mpl: }
cases:
  DF: {labeled: {shards: ffpp, domains: DF}}
  F2F: {labeled: {shards: ffpp, domains: F2F}}
  FS: {labeled: {shards: ffpp, domains: FS}}
  NT: {labeled: {shards: ffpp, domains: NT}}
tests:
  DF: {shards: ffpp, domains: DF}
  F2F: {shards: ffpp, domains: F2F}
  FS: {shards: ffpp, domains: FS}
  NT: {shards: ffpp, domains: NT}
# Accuracy and "AUC" in percent, from Moon, Ok and Lee (2024), CC BY 4.0. Their AUC is balanced accuracy.
paper:
  efficientnet_b5:
    DF:
      DF: {supervised: [89.35, 89.35], mpl: [90.08, 90.08]}
      F2F: {supervised: [51.59, 51.60], mpl: [51.70, 51.70]}
      FS: {supervised: [55.97, 52.06], mpl: [56.45, 52.65]}
      NT: {supervised: [55.37, 51.26], mpl: [55.41, 51.37]}
    F2F:
      DF: {supervised: [57.56, 57.55], mpl: [53.87, 53.84]}
      F2F: {supervised: [77.21, 77.21], mpl: [80.35, 80.35]}
      FS: {supervised: [56.47, 54.05], mpl: [55.48, 51.92]}
      NT: {supervised: [54.63, 51.91], mpl: [54.76, 50.99]}
    FS:
      DF: {supervised: [57.25, 57.22], mpl: [57.61, 57.88]}
      F2F: {supervised: [51.76, 51.77], mpl: [51.98, 51.99]}
      FS: {supervised: [84.52, 84.31], mpl: [87.90, 87.43]}
      NT: {supervised: [53.79, 49.89], mpl: [54.32, 49.80]}
    NT:
      DF: {supervised: [58.72, 58.71], mpl: [61.03, 61.00]}
      F2F: {supervised: [54.52, 54.53], mpl: [55.88, 55.89]}
      FS: {supervised: [51.65, 49.42], mpl: [53.29, 49.34]}
      NT: {supervised: [64.13, 63.33], mpl: [74.79, 74.47]}
  resnet50:
    DF:
      DF: {supervised: [91.16, 91.16], mpl: [91.29, 91.30]}
      F2F: {supervised: [52.91, 52.89], mpl: [51.92, 51.86]}
      FS: {supervised: [56.80, 52.68], mpl: [57.02, 53.00]}
      NT: {supervised: [55.91, 51.77], mpl: [55.45, 51.33]}
    F2F:
      DF: {supervised: [53.94, 53.90], mpl: [53.79, 53.75]}
      F2F: {supervised: [82.47, 82.48], mpl: [83.98, 83.97]}
      FS: {supervised: [54.62, 50.97], mpl: [55.32, 51.35]}
      NT: {supervised: [54.76, 51.20], mpl: [54.96, 51.04]}
    FS:
      DF: {supervised: [56.34, 56.30], mpl: [59.57, 59.53]}
      F2F: {supervised: [51.16, 51.10], mpl: [51.57, 51.52]}
      FS: {supervised: [87.55, 87.21], mpl: [88.31, 88.09]}
      NT: {supervised: [53.67, 49.44], mpl: [53.81, 49.61]}
    NT:
      DF: {supervised: [60.45, 60.43], mpl: [60.17, 60.15]}
      F2F: {supervised: [54.74, 54.70], mpl: [53.56, 53.51]}
      FS: {supervised: [51.59, 48.15], mpl: [51.84, 48.51]}
      NT: {supervised: [74.96, 74.28], mpl: [76.22, 75.84]}
  resnet101:
    DF:
      DF: {supervised: [91.16, 91.16], mpl: [91.13, 91.13]}
      F2F: {supervised: [52.69, 52.63], mpl: [51.26, 51.20]}
      FS: {supervised: [56.90, 52.73], mpl: [56.02, 51.84]}
      NT: {supervised: [55.93, 51.74], mpl: [54.93, 50.73]}
    F2F:
      DF: {supervised: [53.63, 53.59], mpl: [53.50, 53.46]}
      F2F: {supervised: [81.41, 81.41], mpl: [83.50, 83.49]}
      FS: {supervised: [54.33, 50.08], mpl: [54.86, 50.85]}
      NT: {supervised: [54.62, 51.01], mpl: [55.17, 51.28]}
    FS:
      DF: {supervised: [57.04, 57.70], mpl: [59.55, 59.51]}
      F2F: {supervised: [51.43, 51.37], mpl: [51.84, 51.79]}
      FS: {supervised: [87.59, 87.37], mpl: [87.75, 87.66]}
      NT: {supervised: [53.66, 49.55], mpl: [53.61, 49.59]}
    NT:
      DF: {supervised: [62.66, 62.65], mpl: [60.16, 60.14]}
      # F2F: Table 6 repeats the results of the case DF here.
      # FS: Table 6 repeats the results of the case DF here.
      NT: {supervised: [74.17, 74.56], mpl: [76.03, 75.53]}
  resnext50_32x4d:
    DF:
      DF: {supervised: [90.29, 90.29], mpl: [91.14, 91.14]}
      F2F: {supervised: [51.83, 51.73], mpl: [51.66, 51.56]}
      FS: {supervised: [56.57, 52.53], mpl: [57.24, 53.21]}
      NT: {supervised: [55.25, 51.57], mpl: [54.72, 50.50]}
    F2F:
      DF: {supervised: [54.57, 54.58], mpl: [54.46, 54.47]}
      F2F: {supervised: [81.19, 81.17], mpl: [82.87, 82.85]}
      FS: {supervised: [54.31, 50.38], mpl: [55.28, 51.45]}
      NT: {supervised: [54.67, 50.89], mpl: [54.80, 51.02]}
    FS:
      DF: {supervised: [59.23, 59.23], mpl: [60.33, 60.33]}
      F2F: {supervised: [52.02, 51.93], mpl: [52.98, 52.89]}
      FS: {supervised: [87.04, 86.77], mpl: [87.36, 87.36]}
      NT: {supervised: [53.31, 49.22], mpl: [53.41, 49.55]}
    NT:
      DF: {supervised: [60.58, 60.58], mpl: [58.50, 58.51]}
      F2F: {supervised: [54.16, 54.11], mpl: [52.46, 52.38]}
      FS: {supervised: [49.17, 46.78], mpl: [51.26, 47.80]}
      NT: {supervised: [74.26, 74.43], mpl: [76.32, 75.78]}
