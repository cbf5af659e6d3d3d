"""The search for the most accurate model in a given time."""
