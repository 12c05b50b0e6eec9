"""Reads the user's optimizers and applies their rules to the user's own state."""
