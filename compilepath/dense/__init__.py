"""Our own CPU kernels for a model's dense layers. The option `dense_kernels` turns them off."""
