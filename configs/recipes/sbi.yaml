# Self-blended images (Shiohara and Yamasaki 2022): their network, size and optimizer, with this toolkit's blending.
# It trains on real faces only, and has not been run at this size.
method: {name: sam, radius: 0.05}
model: {backbone: tf_efficientnet_b4.ap_in1k, size: 380, checkpointing: true}
data: {forgeries: 1, self_blend: 1, augmentation: mild, degrade: 0.5}
batch: {labeled: 32, unlabeled: 0}
optimizer: {name: sgd, lr: 1.0e-3, schedule: linear}
train: {steps: 36000} # 100 epochs over 8 frames of each real training video of FaceForensics++
validation: {keep: best}
