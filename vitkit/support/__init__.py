"""Small tools that need nothing of the package but the model."""
