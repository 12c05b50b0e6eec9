"""All that an adapter needs, in one import. See docs/adapters.md."""

# ruff: noqa: F401
from compilepath._compat.modules import parameters_of
from compilepath.embedding.batch import RawBags
from compilepath.embedding.ops.jagged import read_size
from compilepath.embedding.spec import Feature, Layout, TableSpec
from compilepath.embedding.tables import TableSet
from compilepath.frontend.module_lookup import ModuleLookup, Unfusable, adapt, read_weight
from compilepath.frontend.traced import checked_bags, constant_token, handle_of, pooled, run_eagerly, spec_of
