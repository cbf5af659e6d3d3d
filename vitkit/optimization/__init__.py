"""The search for a faster variant of a model."""
