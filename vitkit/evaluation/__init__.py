"""How good a model is, and why: metrics, charts, the report and heat maps."""
