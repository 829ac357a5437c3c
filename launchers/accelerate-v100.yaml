# One node of four GPUs. For more nodes, see docs/clusters.md.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: fp16
num_machines: 1
num_processes: 4 # on all nodes together
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
deepspeed_config:
  zero_stage: 0
  # Start each node yourself. The default, pdsh, writes the environment, including secrets, to ./.deepspeed_env.
  deepspeed_multinode_launcher: standard
