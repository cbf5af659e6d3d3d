"""Model folders as others get them: the card, fresh code, and the upload."""
