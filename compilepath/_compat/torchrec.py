"""The private attributes of TorchRec's objects. Importing this does not import TorchRec.

A batch's other fields have public getters that neither compute nor cache: `keys`, `values`, `weights_or_none`,
`lengths_or_none`, `offsets_or_none` and `inverse_indices_or_none`.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

from compilepath._compat.tracing import untraced
from compilepath.errors import UnsupportedTorchError

_unprobed: list[tuple[str, str]] = []


def private(owner: str, name: str) -> Callable[[Any], Any]:
    """A getter, which Dynamo can trace, for an attribute that instances of `package.module:Class` have."""
    _unprobed.append((owner, name))
    return untraced(lambda instance: getattr(instance, name))


def probe() -> None:
    """Once TorchRec has been imported: raises unless each attribute is still set by its class's constructor."""
    while _unprobed:
        owner, name = _unprobed[-1]
        try:
            classes = pkgutil.resolve_name(owner).__mro__
        except (ImportError, AttributeError):
            classes = ()
        constructors = (getattr(cls.__init__, "__wrapped__", cls.__init__) for cls in classes)
        if not any(name in each.__code__.co_names for each in constructors if hasattr(each, "__code__")):
            raise UnsupportedTorchError(f"this release of TorchRec has no {owner}.{name}, which compilepath needs")
        _unprobed.pop()


# [keys, ranks], or None for a fixed batch. The public getter turns it into lists.
stride_tensor = private("torchrec:KeyedJaggedTensor", "_stride_per_key_per_rank")
