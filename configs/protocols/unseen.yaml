description: Trained on FaceForensics++, whole or less one generator; tested on it and on sets that are never trained on.
shards:
  ffpp: # FaceForensics++
  dfdc: # an optional test set
domains: {DF: Deepfakes, F2F: Face2Face, FS: FaceSwap, NT: NeuralTextures}
methods: {probe: , cross-domain-cpu: }
cases:
  all: {labeled: {shards: ffpp}, tests: {known: {shards: ffpp}, DFDC: {shards: dfdc}}}
  no DF: {labeled: {shards: ffpp, domains: [F2F, FS, NT]}, tests: {left out: {shards: ffpp, domains: DF}}}
  no F2F: {labeled: {shards: ffpp, domains: [DF, FS, NT]}, tests: {left out: {shards: ffpp, domains: F2F}}}
  no FS: {labeled: {shards: ffpp, domains: [DF, F2F, NT]}, tests: {left out: {shards: ffpp, domains: FS}}}
  no NT: {labeled: {shards: ffpp, domains: [DF, F2F, FS]}, tests: {left out: {shards: ffpp, domains: NT}}}
