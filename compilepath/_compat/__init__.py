"""Every use of a private torch API. Each module probes what it needs on import."""
