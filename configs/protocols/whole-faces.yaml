description: Face swaps and real portraits are labelled; portraits that were generated whole are only in the pool (Table 12).
shards:
  ffpp: # FaceForensics++
  portraits: # real ones, such as FFHQ
  generated: # other real portraits and generated ones, downscaled and compressed identically; its train split is the pool
settings: {probe.fit: true}
methods:
  before: {recipe: probe, data.keep_framing: true}
  supcon-mpl: {recipe: adapt, method: {name: supcon-mpl, threshold: 0.95, contrast_weight: 1}}
  adapt: {train.steps: 0}
cases:
  swaps and portraits: {labeled: {shards: [ffpp, portraits]}, unlabeled: {shards: generated}}
tests:
  generated: {shards: generated}
  known: {shards: ffpp}
