"""Says why a model is slow or recompiles."""

from compilepath.explain.dry_run import explain
from compilepath.explain.report import Explanation

__all__ = ["Explanation", "explain"]
