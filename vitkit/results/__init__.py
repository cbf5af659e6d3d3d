"""What the commands return, as dataclasses. The command line prints them, and run.json and the card store them."""
