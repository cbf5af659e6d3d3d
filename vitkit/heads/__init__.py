"""From features to a decision, on numpy arrays: tasks, linear heads, calibration and abstaining."""
