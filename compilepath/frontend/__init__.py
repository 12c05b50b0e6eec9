"""One module per foreign module or optimizer. Only these know TorchRec, which is optional."""

import importlib
import importlib.util
import sys
import threading

from compilepath._compat import torchrec as private_torchrec

_installing = threading.RLock()
_waiting = {
    "torch": ("nn.recurrent", "nn.packing"),
    "torchrec": (
        "torchrec.batch",
        "torchrec.jagged",
        "torchrec.bags",
        "torchrec.sequences",
        "torchrec.positions",
        "torchrec.fused",
        "torchrec.quantised",
        "torchrec.regroup",
        "torchrec.stateful",
        "torchrec.optim",
    ),
    "fbgemm_gpu": ("fbgemm.tables", "fbgemm.quantised", "fbgemm.fakes"),
}


def install(import_libraries: bool = False) -> None:
    """Adapts the libraries that are in use. With `import_libraries`, also those that are only installed."""
    for library in list(_waiting):
        if import_libraries and library not in sys.modules and importlib.util.find_spec(library):
            try:
                importlib.import_module(library)
            except (ImportError, OSError):
                continue  # a broken library matters only to code that imports it, which gets the error itself
        if sys.modules.get(library) is not None:
            with _installing:
                for name in _waiting.get(library, ()):
                    importlib.import_module(f"{__name__}.{name}").install()
                if library == "torchrec":
                    private_torchrec.probe()
                _waiting.pop(library, None)
