"""`torch.nn`'s tables."""
