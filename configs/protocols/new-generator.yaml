description: >-
  Three FaceForensics++ generators are labelled on half of the source videos. The pool is the other half's real faces
  and the fourth generator's fakes. Every method starts from the same probe.
shards:
  ffpp: # FaceForensics++
domains: {DF: Deepfakes, F2F: Face2Face, FS: FaceSwap, NT: NeuralTextures}
settings:
  probe.fit: true
  data: {labeled_fraction: 0.5, unlabeled_apart: true, unlabeled_fake_share: 0.5}
methods:
  no pool: {recipe: adapt, method.name: supervised}
  supcon-mpl: {recipe: adapt, method: {name: supcon-mpl, threshold: 0.95, contrast_weight: 1}}
  fixmatch: {recipe: adapt, method: {name: fixmatch, threshold: 0.95}}
  freematch: {recipe: adapt, method.name: freematch}
  adapt: {train.steps: 0}
  true labels: {recipe: adapt, train.steps: 0, pool.reveal: 100000}
cases:
  DF:
    labeled: {shards: ffpp, domains: [F2F, FS, NT]}
    unlabeled: {shards: ffpp, domains: DF}
    tests: {new: {shards: ffpp, domains: DF}, known: {shards: ffpp, domains: [F2F, FS, NT]}}
  F2F:
    labeled: {shards: ffpp, domains: [DF, FS, NT]}
    unlabeled: {shards: ffpp, domains: F2F}
    tests: {new: {shards: ffpp, domains: F2F}, known: {shards: ffpp, domains: [DF, FS, NT]}}
  FS:
    labeled: {shards: ffpp, domains: [DF, F2F, NT]}
    unlabeled: {shards: ffpp, domains: FS}
    tests: {new: {shards: ffpp, domains: FS}, known: {shards: ffpp, domains: [DF, F2F, NT]}}
  NT:
    labeled: {shards: ffpp, domains: [DF, F2F, FS]}
    unlabeled: {shards: ffpp, domains: NT}
    tests: {new: {shards: ffpp, domains: NT}, known: {shards: ffpp, domains: [DF, F2F, FS]}}
