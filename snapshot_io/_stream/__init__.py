"""Epochs, ranks, workers and their saved state, with no framework. stream.py explains how resuming works."""
