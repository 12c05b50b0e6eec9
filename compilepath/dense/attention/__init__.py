"""Attention over jagged histories."""
