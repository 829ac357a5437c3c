cards: ^CPU$
precision: auto # bf16 where the processor has instructions for it
gradient_dtype: fp32
decoder: cpu
compile: transformers # compiled convolutional blocks are slower than eager ones on a CPU
