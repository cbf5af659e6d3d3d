"""`vitkit review`: what is wrong with a labelled set. `vitkit.review` is the function, hence this folder's name."""
