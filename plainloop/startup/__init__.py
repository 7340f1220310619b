"""Setting a run up: its data, with every check that needs no model; and then its model."""
