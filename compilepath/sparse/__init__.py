"""The static feature layout, the tensor-only batch and its checks."""
