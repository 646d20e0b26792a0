"""Reads images from folders, zip files and NumPy files."""
