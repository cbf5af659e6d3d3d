"""What a frozen backbone makes of images, and the heads that are fitted to that."""
