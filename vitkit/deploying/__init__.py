"""A model that answers and abstains without vitkit: as a script, as a static site, or as a Hub Space."""
