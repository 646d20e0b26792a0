"""Reads a model's code, without running or changing anything, to answer two questions.

`uses` says who can reach each layer, and `flow` where each tensor goes. Both err on one side: what
they do not understand counts as one more use, which can only keep a pair from being fused.
"""
