"""Running a model: prediction, scoring, optimisation, explanation and reports."""
