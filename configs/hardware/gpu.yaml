# Any GPU that no other profile matches.
precision: auto
gradient_dtype: compute
decoder: gpu
compile: true # disabled, with a warning, where Triton does not work
