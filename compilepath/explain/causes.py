"""Turns Dynamo's breaks and recompiles, and modules that keep their own code, into the user's line and a remedy."""

import re
from collections.abc import Iterator, Sequence
from traceback import FrameSummary

from compilepath._compat.observe import Compilation, GraphBreak
from compilepath.compiler.rewrites.attention import PaddedAttention
from compilepath.explain.calls import CallTarget
from compilepath.explain.places import innermost, locate, spell
from compilepath.explain.report import Break, Fallback, Recompile
from compilepath.frontend.survey import Finding, Support

# The first pattern that matches gives the remedy.
_BREAK_REMEDIES = {
    r"runs its own forward": "Remove that cause, and the module's lookups join the graph.",
    r"[Ss]parse [Tt]ensor": "Build the sparse matrix outside the model, and only pass it to torch.sparse.mm.",
    r"numpy.random|Random\.|mtrand": "Draw these numbers with torch, or in the loader.",
    r"numpy function|ndarray": "Write this line in torch, or compute it once in __init__.",
    r"[Dd]ata.dependent (branch|assert)|Could not guard on data-dependent": (
        "Compute both sides and choose with torch.where, or use torch.cond; do not branch on a tensor's contents."
    ),
    r"Data-dependent squeeze": "Name the dim to squeeze, or use flatten, so that the result always has as many dims.",
    r"size of 0 or 1": "None is needed: other batches keep their graph.",
    r"Tensor\.(item|tolist|numpy)|Data-dependent float": (
        "Keep the value in a tensor, or return it and read it after the call."
    ),
    r"[Dd]ynamic shape operator|[Dd]ata.dependent operator": (
        "Keep the size fixed: mask with torch.where in place of selecting elements."
    ),
    r"`print`|builtin print|[Ll]ogg(er|ing)": "Print or log outside the model, from what it returns.",
    r"recompile limit|fullgraph=True": "Remove the cause of the recompiles.",
    r"(compiler|_dynamo)\.disable": "Remove torch.compiler.disable, or call that function outside the model.",
    r"graph_break": "Remove the explicit graph break.",
}
_RECOMPILE_REMEDIES = {
    r"test on the batch": "None is needed: each branch is compiled once. torch.where would make them one graph.",
    r"dtype mismatch": "Convert that tensor to one type in the loader.",
    r"stride mismatch|\.stride\(\d+\)|storage_offset": "Make that tensor contiguous in the loader.",
    r"rank mismatch": "Give that tensor the same number of dimensions in every batch.",
    r"requires_grad|dispatch key": "Make every batch's tensors the same way: one device, one requires_grad, one mode.",
    r"GLOBAL_STATE|\.training\b": "None is needed: each mode, such as evaluation or autocast, is compiled once.",
    r"stride_per_key_per_rank|inverse_indices\S* is": "None is needed: fixed and variable batches have a graph each.",
    r"\.size\(\d+\) (!= 1|== 1|> 1|>= 2)$|^2 <= |size mismatch.*(expected|actual) 1\b": (
        "None is needed: a size of one, such as a batch of one sample, is compiled once on its own."
    ),
    r"size mismatch at index 0|^\S+\.size\(\d+\) == \d+$": (
        "The graph fixed this size. Do not loop over a batch, or meet it with a constant or the result of a break."
    ),
    r"size mismatch": "This size has now become a symbol. torch._dynamo.mark_dynamic spares the first compilation.",
    r"\.size\(\d+\)": "The code branches on a size. Make both sides one computation, or accept a graph for each.",
    r"len\(|KeyError|keys|is (not )?None|check_type_id|Duplicate|duplicate": (
        "Give every batch the same structure: the same keys, fields and types, in the same order."
    ),
    r"": "A Python value changed. Keep it in a tensor, such as a buffer, and change that in place.",
}
_MODULE_REMEDIES = {
    Support.SUBCLASS: "Its calls of super().forward() use our kernels. Look up rows only that way.",
    Support.OBSTRUCTED: _BREAK_REMEDIES["runs its own forward"],
    Support.UNSUPPORTED: "If it breaks the graph or gives tables dense gradients, add an adapter: docs/adapters.md.",
}


def unadapted(findings: Sequence[Finding]) -> Iterator[Fallback]:
    for finding in findings:
        if finding.support != Support.ADAPTED:
            yield Fallback(finding.path or "model", finding.reason, _MODULE_REMEDIES[finding.support])


def breaks(seen: Sequence[GraphBreak]) -> tuple[Break, ...]:
    """Each frame above a break meets it again, so only the first report of a line counts. The root one is first."""
    found: dict[object, Break] = {}
    # A break in one of our adapters is met again in the adapter's own frames, which name no line of the model.
    for graph_break in [each for each in seen if innermost(each.stack) or "limit" in each.kind] or seen:
        where, reason = locate(graph_break.stack), graph_break.kind
        if own := re.search(r"User-inserted graph break\. Message: (.+)", graph_break.explanation):
            reason = own[1] if own[1] != "None" else reason
        elif graph_break.explanation:
            reason = f"{reason}: {graph_break.explanation}"
        fallback = (
            graph_break.hints[0] if graph_break.hints else "Move this step out of the model, or write it in torch."
        )
        remedy = _choose(_BREAK_REMEDIES, f"{reason} {graph_break.context}") or fallback
        found.setdefault(innermost(graph_break.stack) or reason, Break(reason, where, remedy))
    return tuple(found.values())


def recompile(batch: int, compilations: Sequence[Compilation], target: CallTarget) -> Recompile:
    """Why a batch that was not the first had to be compiled."""
    code, guard, stack = next((each for each in compilations if each.failed_guard), compilations[0])
    if not guard:
        where = locate([FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)])
        reason = "it reached code that no earlier batch had"
        return Recompile(batch, reason, where, "Remove the graph break ahead of that code.")
    condition, _, comment = guard.partition("  # ")
    condition = spell(re.sub(r"\(HINT: .*", "", condition).strip().removeprefix("0 <= "), target)
    places = re.findall(r"(?:^| and )(\S+:\d+.*?) \(\)(?= and | \(|$)", comment.strip())  # a range has one for each end
    where = locate(stack) or (places[-1] if places else "")
    reason = condition if "mismatch" in condition or "changed" in condition else f"{condition} no longer holds"
    return Recompile(batch, reason, where, _choose(_RECOMPILE_REMEDIES, condition))


def failure(graph: int, error: Exception) -> Fallback:
    reason = f"it cannot be compiled. {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return Fallback(f"graph {graph}", reason, "Wrap the module that does this in torch.compiler.disable.")


def uncompiled(autograd_call: str) -> Fallback:
    remedy = "Make that call in your loop, on parameters, and give the compiled model its result."
    return Fallback("model", f"it trains uncompiled, because its graph breaks and {autograd_call}", remedy)


def padded_attention(found: PaddedAttention) -> Fallback:
    remedy = "docs/sequences.md lists the forms that are computed on the real items alone."
    return Fallback(f"attention{found.line}", f"it runs padded, because {found.obstacle}", remedy)


def unpipelined(found: tuple[str, str]) -> Fallback:
    name, reason = found
    return Fallback(name, f"it {reason}", "docs/sharding.md says which inputs can be sent ahead.")


def _choose(remedies: dict[str, str], text: str) -> str:
    return next((remedy for pattern, remedy in remedies.items() if re.search(pattern, text)), "")
