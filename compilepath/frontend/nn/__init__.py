"""`torch.nn`'s tables, recurrent layers and modules' methods."""
