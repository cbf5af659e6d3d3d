"""Folders, manifests and datasets, all read into one form: `LabelledData`."""
