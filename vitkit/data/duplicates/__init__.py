"""Copies and near-copies of an image."""
