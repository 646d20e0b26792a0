"""One file for each metric on features."""
