"""Finds calls of autograd in a model's own code, as adversarial training and gradient penalties make.

To autograd a compiled graph is one node, so such a call would miss the uses of a tensor inside it. By the time that
Dynamo meets the call an earlier graph may have run, so the code is searched by name ahead of that.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from compilepath.frontend.nn.methods import names_in

_TENSOR_METHODS = {"backward", "retain_grad", "register_hook"}
_LIBRARIES = {"torch", "torchrec", "fbgemm_gpu", "compilepath"}


def find_autograd_call(code: CodeType, scope: Mapping[str, Any], variables: Iterable[Any]) -> str | None:
    """Describes one in a frame's code, or in a function, method or submodule that the frame can reach."""
    for reached, names, used in _Reach(variables).code_from(code, scope):
        calls = names & _TENSOR_METHODS
        if {"autograd", "grad"} <= names or any(each is torch.autograd.grad for each in used):
            calls.add("autograd.grad")
        if calls:
            return f"{reached.co_name}() in {reached.co_filename} calls {min(calls)}"
    return None


class _Reach:
    def __init__(self, values: Iterable[Any]) -> None:
        self._waiting = list(values)
        self._named = {"forward"}
        self._unnamed: dict[str, list[Any]] = defaultdict(list)  # modules' members that no code has named yet

    def code_from(self, code: CodeType, scope: Mapping[str, Any]) -> Iterator[tuple[CodeType, set[str], list[Any]]]:
        """Each with the names in it, and the globals that they stand for."""
        if not _is_library(scope.get("__name__")):
            yield self._read(code, scope)
        seen: dict[int, Any] = {}
        while self._waiting:
            value = self._waiting.pop()
            if id(value) in seen:
                continue
            seen[id(value)], kind = value, type(value)
            if kind is FunctionType:
                if not _is_library(value.__globals__.get("__name__")):
                    yield self._read(value.__code__, value.__globals__)
                for cell in value.__closure__ or ():  # holds what a decorator wraps
                    with suppress(ValueError):  # empty
                        self._waiting.append(cell.cell_contents)
            elif kind in (MethodType, staticmethod, classmethod):
                self._waiting += value.__func__, getattr(value, "__self__", None)
            elif kind is partial:
                self._waiting += value.func, *value.args
            elif issubclass(kind, nn.Module):
                self._enter(value)

    def _read(self, code: CodeType, scope: Mapping[str, Any]) -> tuple[CodeType, set[str], list[Any]]:
        names = set(names_in(code))
        used, scopes, seen = [], [scope], set[ModuleType]()
        while scopes:  # through `package.module.function`
            inner = scopes.pop()
            used += (found := [inner[name] for name in names if name in inner])
            packages = {each for each in found if issubclass(type(each), ModuleType)} - seen
            seen |= packages
            scopes += map(vars, packages)
        self._named |= names
        self._waiting += used + [member for name in names for member in self._unnamed.pop(name, ())]
        return code, names, used

    def _enter(self, module: nn.Module) -> None:
        own_classes = (cls for cls in type(module).__mro__ if not _is_library(cls.__module__))
        for owner in (module, *own_classes):
            for name, member in vars(owner).items():
                (self._waiting if name in self._named else self._unnamed[name]).append(member)
        self._waiting += module.children()


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
