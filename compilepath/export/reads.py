"""Finds which members of a batch object the model reads. The others need not keep the example's values."""

from collections.abc import Collection, Mapping
from typing import Any

# Python finds these on the class, without `__getattribute__`, and each can show every member.
_COMPARISONS = ("contains", "eq", "ne", "lt", "le", "gt", "ge", "hash")
_OF_THE_WHOLE = (*_COMPARISONS, "getitem", "iter", "reversed", "repr", "add", "mul", "rmul", "or", "ror")


def recording(container: Any, members: Mapping[Any, Any], read: set[Any]) -> Any:
    """A stand-in for a dict, named tuple or object, which adds the keys of the members that are read to `read`."""
    base: Any = type(container)
    metaclass: Any = type(base)
    names: Collection[Any] = () if isinstance(container, dict) else getattr(base, "_fields", members)
    key_of = dict(zip(names, members))
    built_in = dict if isinstance(container, dict) else tuple if isinstance(container, tuple) else object
    # `get`, `keys` and a class's own methods reach members only through what is recorded here.
    revealing = {"__dict__", "__reduce__", "__reduce_ex__", "__getstate__"}
    revealing |= {name for name in dir(built_in) if not name.startswith("__")} - {"get", "keys"}

    def getattribute(self: Any, name: str) -> Any:
        read.update([key_of[name]] if name in key_of else members if name in revealing else ())
        return base.__getattribute__(self, name)

    def reading_all(name: str) -> Any:
        def method(self: Any, *args: Any) -> Any:
            read.update(members)
            return getattr(base, name)(self, *args)

        return method

    def reading_one(name: str) -> Any:
        def method(self: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
            read.add(key)
            return getattr(base, name)(self, key, *args, **kwargs)

        return method

    specials = [f"__{name}__" for name in _OF_THE_WHOLE if getattr(base, f"__{name}__", None)]
    namespace = {name: reading_all(name) for name in specials if not hasattr(getattr(base, name), "__code__")}
    namespace["__hash__"] = namespace.get("__hash__", base.__hash__)  # defining `__eq__` would drop it
    if built_in is dict:
        namespace |= {name: reading_one(name) for name in ("__getitem__", "__contains__", "get")}
    cls = metaclass(base.__name__, (base,), {**namespace, "__getattribute__": getattribute, "__slots__": ()})
    if built_in is tuple:
        return tuple.__new__(cls, members.values())
    stand_in = cls.__new__(cls)
    for key, member in members.items():
        (base.__setitem__ if built_in is dict else object.__setattr__)(stand_in, key, member)
    return stand_in
