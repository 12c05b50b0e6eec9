"""TorchRec's modules, batches and optimizers."""
