"""Launches the Triton kernels, and checks and tunes each variant on first use."""
