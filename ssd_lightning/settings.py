"""Constructors are the schema: their annotations say what each setting may be."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar, cast, dataclass_transform

from pydantic import ConfigDict, Field, ValidationError, validate_call

from ssd_lightning.errors import UserError

Count = Annotated[int, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Size = Count | tuple[Count, Count]

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_RULES = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def checked(function: F) -> F:
    """Checks and converts a function's arguments by their annotations. A bad one raises a `UserError` that names it."""
    validated = validate_call(config=_RULES)(function)
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return validated(*args, **kwargs)
        except ValidationError as error:
            # A union reports a failure for each of its types. The one that got furthest says the most.
            problem = min(error.errors(), key=lambda found: (found["type"].endswith("_type"), -len(found["loc"])))
            where = problem["loc"][0]
            key = names[where] if isinstance(where, int) else where
            start, _, rule = problem["msg"].partition(" should ")
            text = f"should {rule.split(', unable')[0]}, not {problem['input']!r}." if rule else f"is wrong: {start}."
            raise UserError(text, key) from None

    return cast(F, call)


@dataclass_transform(frozen_default=True)
def component(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass whose fields are checked against their annotations."""
    cls = dataclass(frozen=True)(cls)
    cls.__init__ = checked(cls.__init__)  # type: ignore[method-assign]
    return cls


class RemembersArguments:
    """A base class that records its subclass's constructor arguments, so that a checkpoint can build it again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        vars(instance)["_given_arguments"] = args, kwargs
        return instance

    @property
    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments by name, with its defaults."""
        args, kwargs = vars(self)["_given_arguments"]
        bound = inspect.signature(self.__init__).bind(*args, **kwargs)  # type: ignore[misc]
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name)
        return arguments


def pair(size: int | Sequence[int]) -> tuple[int, int]:
    """Returns (height, width) from one number or two."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])
