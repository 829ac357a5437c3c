description: >-
  FaceForensics++ is labelled, and the pool is from another source, with 0%, 10% or 30% fakes. No method is told that
  fraction. Labels come in rounds of 20, as suggested.
shards:
  ffpp: # FaceForensics++
  other: # another source, with labels, such as Celeb-DF; its train split is the pool
settings: {probe.fit: true, train.steps: 0}
methods:
  not adapted: {recipe: adapt, data.unlabeled_samples: 1} # a pool of one face changes nothing
  0% fake with 0 labels: {recipe: adapt, data.unlabeled_fake_share: 0}
  0% fake with 100 real: {recipe: adapt, data.unlabeled_fake_share: 0, pool.reveal_real: 100}
  10% fake with 0 labels: {recipe: adapt, data.unlabeled_fake_share: 0.1}
  10% fake with 20 labels: {recipe: adapt, data.unlabeled_fake_share: 0.1, pool.reveal: 20}
  10% fake with 60 labels: {recipe: adapt, data.unlabeled_fake_share: 0.1, pool.reveal: 60}
  10% fake with all labels: {recipe: adapt, data.unlabeled_fake_share: 0.1, pool.reveal: 100000}
  30% fake with 0 labels: {recipe: adapt, data.unlabeled_fake_share: 0.3}
  30% fake with 100 real: {recipe: adapt, data.unlabeled_fake_share: 0.3, pool.reveal_real: 100}
  30% fake with 20 labels: {recipe: adapt, data.unlabeled_fake_share: 0.3, pool.reveal: 20}
  30% fake with 60 labels: {recipe: adapt, data.unlabeled_fake_share: 0.3, pool.reveal: 60}
  30% fake with all labels: {recipe: adapt, data.unlabeled_fake_share: 0.3, pool.reveal: 100000}
cases:
  another source: {labeled: {shards: ffpp}, unlabeled: {shards: other}}
tests:
  other: {shards: other}
  known: {shards: ffpp}
