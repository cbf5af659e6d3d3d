"""`vitkit review`: check labels, and give new ones. `vitkit.review` is the function, hence this folder's name."""
