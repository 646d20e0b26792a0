"""One file for each op: its formula in plain PyTorch, then its kernels and their derivatives."""
