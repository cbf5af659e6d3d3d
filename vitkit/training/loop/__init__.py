"""VitkitTrainer, and what one of its steps needs."""
