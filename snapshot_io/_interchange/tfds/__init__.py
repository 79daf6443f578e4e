"""Datasets that TensorFlow Datasets has prepared, read without it."""
