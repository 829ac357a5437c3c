description: >-
  Two of the synthetic corpus's four forgeries are labelled. SupCon-MPL also sees all four without labels: where
  its teacher takes an unknown forgery for real, the student learns that mistake.
shards: {faces: }
seeds: 0
methods:
  supervised: {recipe: demo, method.name: supervised}
  supcon-mpl: {recipe: demo}
cases:
  swap and lipsync:
    labeled: {shards: faces, domains: [swap, lipsync]}
    unlabeled: {shards: faces}
tests:
  swap: {shards: faces, domains: swap}
  lipsync: {shards: faces, domains: lipsync}
  blur: {shards: faces, domains: blur}
  grid: {shards: faces, domains: grid}
