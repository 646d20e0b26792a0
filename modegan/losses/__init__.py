"""Diversity losses for the generator, and gradient penalties for the critic."""
