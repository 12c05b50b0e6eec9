"""`torch.ops.compilepath.*`: schemas, fake kernels and autograd."""
