"""Dataclasses whose fields are checked, and which follow scikit-learn's parameter protocol."""

import copy
import dataclasses
import difflib
import math
import typing
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from .._arrays.libraries import to_numpy
from .._arrays.types import Schedule, cached, unaliased
from .ranges import Choice, Integers, Interval, Range, is_array

IMMUTABLE = {float, int, bool, str, frozenset, type(None)}


class Field(NamedTuple):
    """One field, as its annotation describes it."""

    name: str
    default: Any
    range: Range
    optional: bool
    schedulable: bool

    def read(self, value: Any) -> Any:
        """Check a value. A schedule is returned as it is, and checked each time it is called."""
        if (value is None and self.optional) or (self.schedulable and callable(value)):
            return value
        return self.range.read(self.name, value)


@cached
def fields_of(cls: type[Any]) -> dict[str, Field]:
    """The fields of a dataclass, those of the class itself before those it inherits."""
    hints = typing.get_type_hints(cls, include_extras=True)
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    bases = (base for base in cls.__mro__ if dataclasses.is_dataclass(base))
    depth = {field.name: i for i, base in enumerate(bases) for field in dataclasses.fields(base)}
    return {
        name: _describe(name, defaults[name], unaliased(hints[name]))
        for name in sorted(defaults, key=depth.__getitem__)
    }


def _describe(name: str, default: Any, hint: Any) -> Field:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is bool or origin is Literal:
        return Field(name, default, Choice(arguments or (False, True)), False, False)
    if hint is float:
        return Field(name, default, Interval(-math.inf, math.inf, "()"), False, True)
    if hint is int:
        return Field(name, default, Integers(0), False, False)
    if origin is not Annotated or not isinstance(arguments[1], Range):
        raise TypeError(f"field {name!r} needs a range in its annotation, such as Rate or Decay")
    members = typing.get_args(arguments[0])
    schedulable = isinstance(arguments[1], Interval) and Schedule in members
    return Field(name, default, arguments[1], type(None) in members, schedulable)


class Checked:
    """Base of dataclasses that refuse a bad value at construction and at assignment."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        # @dataclass writes its own version of any of these that the class itself lacks.
        for method in ("__repr__", "__eq__"):
            if method not in vars(cls):
                setattr(cls, method, getattr(cls, method))

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise ValueError if the fields, each in its range, do not fit together."""

    def check_again(self) -> None:
        """For an edit inside a field, which no assignment has seen."""
        for name, field in fields_of(self.__class__).items():
            field.read(getattr(self, name))
        self.check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            self._assign({name: value})
        else:  # still being constructed, so the other fields cannot be consulted yet
            self._field(name).read(value)
            self.__dict__[name] = value

    def _assign(self, changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            self._field(name).read(value)
        before = self.__dict__.copy()
        self.__dict__.update(changes)
        try:
            self.check()
        except TypeError, ValueError:
            self.__dict__.update(before)
            raise

    def _field(self, name: str) -> Field:
        fields = fields_of(self.__class__)
        if name in fields:
            return fields[name]
        close = difflib.get_close_matches(name, fields, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(fields)}"
        raise ValueError(f"{type(self).__name__} has no field {name!r}; {advice}")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the fields by name; with `deep`, also those of nested objects, as `lr__peak`."""
        params = {name: getattr(self, name) for name in fields_of(self.__class__)}
        for name, value in list(params.items()) if deep else ():
            if hasattr(value, "get_params"):
                params |= {f"{name}__{key}": inner for key, inner in value.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change fields in place, nested ones too, and return self."""
        own = {key: value for key, value in params.items() if "__" not in key}
        nested: dict[str, dict[str, Any]] = {}
        for key in params.keys() - own.keys():
            name, _, inner = key.partition("__")
            holder = own.get(name, getattr(self, self._field(name).name))
            if not hasattr(holder, "set_params"):
                raise ValueError(f"cannot set {key!r}: {name}={holder!r} has no fields")
            nested.setdefault(name, {})[inner] = params[key]
        self._assign(own)
        for name, changes in nested.items():
            getattr(self, name).set_params(**changes)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.get_params(deep=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that is newer than a pickle has its default."""
        defaults = {name: field.default for name, field in fields_of(self.__class__).items()}
        vars(self).update(defaults | state)

    def __sklearn_clone__(self) -> Self:
        return copy.deepcopy(self)

    def is_given(self, name: str) -> bool:
        return not same_value(getattr(self, name), fields_of(self.__class__)[name].default)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Checked) or type(other) is not type(self):
            return NotImplemented
        return same_value(self.get_params(deep=False), other.get_params(deep=False))

    def __repr__(self) -> str:
        names = filter(self.is_given, fields_of(self.__class__))
        changed = (f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({', '.join(changed)})"


def same_value(a: Any, b: Any) -> bool:
    """Equality for fields, which may hold arrays. A dict's order counts, as it does in `groups`."""
    if isinstance(a, dict) and isinstance(b, dict):
        return same_value(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    if is_array(a) or is_array(b):
        return is_array(a) and is_array(b) and np.array_equal(to_numpy(a), to_numpy(b))
    return bool(a == b)


def own_copy(value: Any) -> Any:
    """A deep copy that shares users' callables, as a bound method would drag its object along."""
    if isinstance(value, Checked):
        new = object.__new__(type(value))
        vars(new).update(own_copy(value.__getstate__()))
        return new
    if isinstance(value, dict):
        return {key: v if type(v) in IMMUTABLE else own_copy(v) for key, v in value.items()}
    return value if callable(value) else copy.deepcopy(value)
