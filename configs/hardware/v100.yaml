cards: V100
precision: fp16 # Volta has no bf16
gradient_dtype: compute
decoder: gpu
compile: false # Triton supports Ampere and later
