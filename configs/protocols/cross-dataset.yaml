description: Trained on FaceForensics++ c23 and tested on other data sets, as most of the field reports.
shards:
  ffpp: # FaceForensics++
  celebdf: # this and the following sets are optional test sets
  dfdc:
  dfd: # DeepFakeDetection, sharded separately from FaceForensics++
  deeperforensics:
domains: {DF: Deepfakes, F2F: Face2Face, FS: FaceSwap, NT: NeuralTextures}
settings:
  pretrain.steps: 1000
  train.steps: 5000
  finetune.steps: 1000
  validation.keep: best
methods: {supervised: , supcon: , mpl: , supcon-mpl: }
cases:
  FF++: {labeled: {shards: ffpp, domains: [DF, F2F, FS, NT]}}
tests:
  FF++: {shards: ffpp, domains: [DF, F2F, FS, NT]}
  Celeb-DF: {shards: celebdf}
  DFDC: {shards: dfdc}
  DFD: {shards: dfd}
  DeeperForensics: {shards: deeperforensics, reals: ffpp}
