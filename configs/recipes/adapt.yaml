# The recipe of `supcon-mpl adapt`, which takes the model from its RUN argument.
# That command takes these steps only when it tunes the backbone. With train.steps=0 the head is updated in closed form.
extends: probe
method: {name: supcon-mpl-pu, threshold: 0.7, contrast_weight: 0.1}
probe: {fit: false}
data: {keep_framing: true}
batch: {labeled: 32, unlabeled: 32}
optimizer: {lr: 3.0e-4, warmup: 5, schedule: cosine}
train: {steps: 50}
