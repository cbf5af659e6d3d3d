"""Training: recipes, augmentation, distillation, the trainer, and whole runs."""
