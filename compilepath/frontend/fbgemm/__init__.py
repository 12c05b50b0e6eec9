"""FBGEMM's table modules and operators."""
