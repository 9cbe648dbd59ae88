"""Build, compare and test CUDA/NCCL/DeepSpeed/MPI environments."""

__version__ = "0.1.0"
