"""Changes to models that already exist: `fuse` and `replace_transposed`."""
