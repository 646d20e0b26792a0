"""What the training examples share: data, the training loop, and reports."""
