"""Reports the modules that keep their own behaviour."""

from collections.abc import Iterator, Sequence

from compilepath.explain.report import Fallback
from compilepath.frontend.survey import Finding, Support

_REMEDIES = {
    Support.SUBCLASS: "Its calls of super().forward() use our kernels. Look up rows only that way.",
    Support.OBSTRUCTED: "Remove that cause, and the module's lookups join the graph.",
    Support.UNSUPPORTED: "If it breaks the graph or gives tables dense gradients, add an adapter: docs/adapters.md.",
}


def unadapted(findings: Sequence[Finding]) -> Iterator[Fallback]:
    for finding in findings:
        if finding.support != Support.ADAPTED:
            yield Fallback(finding.path or "model", finding.reason, _REMEDIES[finding.support])
