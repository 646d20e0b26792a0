"""Modules for generators and discriminators."""
