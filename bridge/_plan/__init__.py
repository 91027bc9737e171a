"""Plans: which array goes where, as named operations. Applying one needs no model."""
