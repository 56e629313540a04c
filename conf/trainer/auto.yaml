# One device as it is; on several, DDP if a pass fits in memory, and FSDP otherwise.
name: auto
devices: auto # on each node; auto is every visible GPU, or one process on a CPU
num_nodes: auto # what torchrun or srun started, or 1
precision: auto # auto, 32-true, bf16-mixed
compile: auto # auto, true, false
activation_checkpointing: auto # auto, true, false
kernels: auto # auto takes a GPU's fast kernels once they are checked; torch never does
