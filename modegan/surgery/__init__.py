"""Changes to models that already exist. Start at `fuse.py`, or at `transposed.py`."""
