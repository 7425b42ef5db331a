"""The torch engine, for Ascend NPUs, GPUs and CPUs. Internal."""
