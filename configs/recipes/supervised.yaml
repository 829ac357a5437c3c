# Labeled data only: cross-entropy through the entire network.
extends: supcon
method: {name: supervised}
