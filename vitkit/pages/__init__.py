"""The look and the parts that every page shares."""
