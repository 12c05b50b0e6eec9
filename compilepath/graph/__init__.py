"""Only for old pickles; see `settings`."""
