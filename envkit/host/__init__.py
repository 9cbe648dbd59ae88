"""The machine: driver, GPUs, toolchain and limits."""
