cards: RTX 3090
precision: bf16
gradient_dtype: compute
decoder: gpu
compile: true
environment:
  # Peer-to-peer copies between these GPUs hang on many boards and drivers. With NVLink, export it as 0.
  NCCL_P2P_DISABLE: "1"
