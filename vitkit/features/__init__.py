"""From images to the features of a frozen backbone, and from a fitted head back into the model."""
