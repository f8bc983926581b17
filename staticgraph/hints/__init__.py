"""Errors that give our spelling of PaddlePaddle's and PyTorch's names and keywords. `table.py` holds them all.

A hint is no alias: the name stays missing, for `hasattr`, `dir` and type checkers too. Nothing here runs until a
lookup or a call has failed, and `search.py`, which words the hints, is imported only then.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any, NoReturn, ParamSpec, TypedDict, TypeVar

from staticgraph.errors import Error, InvalidTypeError
from staticgraph.hints.table import MEMBERS, NAMES

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=type)


class UnknownAttributeError(Error, AttributeError):
    """A name that a module or object lacks. The hint is found when the error is shown, as `hasattr` shows none."""

    place: str  # a module's name, or a key of MEMBERS
    missing: str

    def __str__(self) -> str:
        from staticgraph.hints.search import name_hint

        return f"{self.message}{name_hint(self.place, self.missing)} (at {self.source})"


class UnknownModuleError(Error, ModuleNotFoundError):
    """An import of a name that we spell otherwise."""


def unknown_attribute(owner: str, place: str, name: str) -> AttributeError:
    message = f"{owner} has no attribute {name!r}"
    if name.startswith("_"):
        return AttributeError(message)
    error = UnknownAttributeError(message)
    error.place, error.missing = place, name
    return error


# Keywords


class NoKeywords(TypedDict):
    """For `**keywords` that are taken only to be refused with a hint, where a wrapper would cost too much."""


def refuse_keywords(function: Callable[..., Any], keywords: Iterable[str], args: tuple[Any, ...] = ()) -> NoReturn:
    from staticgraph.hints.search import keyword_message

    raise InvalidTypeError(keyword_message(function, keywords, args)) from None


def explain_call(
    error: TypeError, function: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]
) -> None:
    """Raise a better error if this one, which the caller of `function` has just caught, is for an unknown keyword."""
    was_entered = error.__traceback__ is None or error.__traceback__.tb_next is not None
    if not was_entered and isinstance(function, FunctionType | MethodType) and "unexpected keyword" in str(error):
        refuse_keywords(function, keywords, args)


def hints_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Give a function the hints. `ops.apply.public` and `checks_flags` do so by themselves."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            explain_call(error, function, args, kwargs)
            raise

    return call


def hints_methods(cls: C) -> C:
    """`hints_keywords` for a class's own constructor and public methods."""
    for name, member in vars(cls).items():
        is_public = name == "__init__" or not (name.startswith("_") or name == "forward")  # a layer's call sees to that
        if is_public and type(member) is FunctionType and not hasattr(member, "__wrapped__"):
            setattr(cls, name, hints_keywords(member))
    return cls


# Modules


def hint_module(name: str) -> None:
    """Give a module the hints, and the constructors of the classes in it."""

    def __getattr__(attribute: str) -> NoReturn:
        raise unknown_attribute(f"module {name!r}", name, attribute)

    members = vars(sys.modules[name])
    members["__getattr__"] = __getattr__
    members.setdefault("__path__", [])  # only for a package does `from ... import` go on to ask the finders
    for member in members.values():
        if isinstance(member, type) and member.__module__.startswith(name):
            for cls in member.__mro__[:-1]:
                constructor = vars(cls).get("__init__")
                if type(constructor) is FunctionType and not hasattr(constructor, "__wrapped__"):
                    cls.__init__ = hints_keywords(constructor)  # type: ignore[misc]


class _LastFinder:
    """Python asks it for a module that no other finder has, and for what `from package import name` did not find."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("staticgraph."):
            from staticgraph.hints.search import known_hint

            package, _, missing = name.rpartition(".")
            if not missing.startswith("_") and (hint := known_hint(package, missing)):
                raise UnknownModuleError(f"cannot import name {missing!r} from {package!r}{hint}")


sys.meta_path.append(_LastFinder)


# Members


def hints_members(place: str) -> Callable[[C], C]:
    """Give a class the hints of `MEMBERS[place]`, through `__getattr__`. Users' subclasses get them too."""
    names = set(" ".join(MEMBERS[place]).split())

    def decorate(cls: Any) -> Any:
        def __getattr__(self: Any, name: str) -> Any:
            if (inherited := getattr(super(cls, self), "__getattr__", None)) is not None:
                return inherited(name)
            if name in names and not hasattr(type(self), name):
                raise unknown_attribute(f"{type(self).__name__!r} object", place, name)
            return object.__getattribute__(self, name)  # for Python's own error, or that of a property

        cls.__getattr__ = __getattr__
        return hints_methods(cls)

    return decorate


class _Absent:
    """A member that only raises. Unlike `__getattr__`, it does not slow the reading of every other member."""

    __slots__ = ("place", "name")

    def __init__(self, place: str, name: str) -> None:
        self.place, self.name = place, name

    def __get__(self, item: object, owner: type) -> NoReturn:
        raise unknown_attribute(f"{owner.__name__!r} object", self.place, self.name)


class _Unsettable(_Absent):
    __slots__ = ()

    def __set__(self, item: object, value: object) -> NoReturn:
        self.__get__(item, type(item))


def _present(cls: type, names: Iterable[str]) -> list[str]:
    def found(name: str) -> object:
        return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)

    return [name for name in names if not isinstance(found(name), _Absent)]


def _instance_dir(self: object) -> list[str]:
    return _present(type(self), object.__dir__(self))


def hint_busy_class(cls: Any) -> None:
    """`hints_members` for a class whose members are read at every op or run."""
    for name in " ".join(MEMBERS[cls.__name__]).split():
        setattr(cls, name, _Absent(cls.__name__, name))
    cls.__dir__ = _instance_dir


class ValueType(type):
    def __dir__(cls) -> list[str]:
        return _present(cls, super().__dir__())


class ValueHints(metaclass=ValueType):
    """The last base of Variable and Tensor, which holds the methods that they lack."""

    __slots__ = ()
    __dir__ = _instance_dir


def hint_values(functions: Iterable[str]) -> None:
    """`functions` are our own ops, any of which is a method elsewhere."""
    in_place = "add_ sub_ subtract_ mul_ multiply_ div_ scale_ clamp_ clip_ masked_fill_ scatter_ relu_ unsqueeze_"
    listed = " ".join([*MEMBERS["Value"], *NAMES, in_place]).split()
    for name in {*functions, *listed}:
        if name[0].islower():
            setattr(ValueHints, name, _Unsettable("Value", name))
