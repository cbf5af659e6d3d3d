"""Manifests, workbooks, datasets and the exports of labelling tools."""
