"""Generated kernels: one variant description, and one template per operation and language."""
