"""`python -m compilepath demo`: a short training run, as a user would write it."""
