# V100 to Blackwell, driver 525 or later.
name: envkit-cuda12
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - setuptools
  - wheel
  - openmpi=5
  - mpi4py
  - gxx=13
  # Points the compiler at this environment's headers and libraries, with no variable set.
  - conda-gcc-specs
  - sysroot_linux-64=2.28
  - libaio
  # NCCL falls back to TCP in silence without libibverbs.
  - rdma-core
  # torch's wheels bring the CUDA run time and NCCL. These are for compiling ops.
  - cuda-version=12.8
  # Not cuda-nvcc: its activation makes every op compile for all GPU generations.
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-profiler-api
  - libcublas-dev
  - libcufile-dev
  - libcurand-dev
  - libcusolver-dev
  - libcusparse-dev
