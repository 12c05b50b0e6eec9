"""Tables and batches as tensors: their descriptions, their checks and the operators on them."""
