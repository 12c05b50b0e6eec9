"""Reports the modules that keep their own behaviour."""

from collections.abc import Iterator, Sequence

from compilepath.adapters.survey import Finding, Standing
from compilepath.explain.report import Fallback

_REMEDIES = {
    Standing.SUBCLASS: "Its calls of super().forward() use our kernels. Look up rows only that way.",
    Standing.OBSTRUCTED: "Remove that cause, and the module's lookups join the graph.",
    Standing.STRANGER: "If it breaks the graph or gives tables dense gradients, add an adapter: docs/adapters.md.",
}


def unadapted(findings: Sequence[Finding]) -> Iterator[Fallback]:
    for finding in findings:
        if finding.standing != Standing.ADAPTED:
            yield Fallback(finding.path or "model", finding.reason, _REMEDIES[finding.standing])
