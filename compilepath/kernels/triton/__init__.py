"""The GPU kernels. On CPU tensors they run in Triton's interpreter."""
