description: Pools that must leave a detector no worse, and one from another data set with its own fakes.
shards:
  ffpp: # FaceForensics++
  other: # faces from another camera, with labels, such as DFDC
settings:
  probe.fit: true
  data: {labeled_fraction: 0.5, unlabeled_apart: true}
methods:
  before: {recipe: probe, data.keep_framing: true}
  adapt: {train.steps: 0}
cases:
  nothing new: {labeled: {shards: ffpp}}
  reals only: {labeled: {shards: ffpp}, settings: {data.unlabeled_fake_share: 0}}
  another camera: {labeled: {shards: ffpp}, unlabeled: {shards: other}, settings: {data.unlabeled_fake_share: 0}}
  another data set: {labeled: {shards: ffpp}, unlabeled: {shards: other}}
tests:
  known: {shards: ffpp}
  other: {shards: other}
