"""All that an adapter needs, in one import. See docs/adapters.md."""

__all__ = [
    *("ModuleLookup", "Unfusable", "adapt", "parameters_of", "read_weight"),
    *("Feature", "Layout", "TableSet", "TableSpec"),
    *("RawBags", "checked_bags", "constant_token", "handle_of", "pooled", "read_size", "run_eagerly", "spec_of"),
]
