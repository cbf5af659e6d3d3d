"""A web page and an HTTP API for a model, on this computer or as a Hub Space."""
