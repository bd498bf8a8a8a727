"""Options: one flat set of names for the user, grouped by who reads them."""
