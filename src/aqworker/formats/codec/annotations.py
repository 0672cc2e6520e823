"""Reading annotations, without failing on those that exist only for type checkers."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

if sys.version_info >= (3, 14):  # which evaluates annotations when they are first read
    from annotationlib import Format, get_annotations

    _signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _written_signature = functools.partial(inspect.signature, annotation_format=Format.STRING)
    _annotations = functools.partial(get_annotations, format=Format.FORWARDREF)
    _written_annotations = functools.partial(get_annotations, format=Format.STRING)
else:
    _signature = _written_signature = inspect.signature
    _annotations = _written_annotations = inspect.get_annotations


@dataclass(frozen=True)
class Unresolved:
    """Stands for an annotation that could not be evaluated. Any value fits it."""

    text: str
    cause: str

    def __str__(self) -> str:
        return f"the annotation {self.text!r} could not be resolved ({self.cause})"


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """Like `inspect.signature`, but an annotation may name something that is not defined."""
    try:
        return _signature(_unwrapped(function))
    except ValueError:  # it tells none, as some built-ins and asgiref's `async_to_sync` do
        return _signature(lambda *args, **kwargs: None)


def resolved_signature(
    function: Callable[..., object], skip: int, omit: Collection[str]
) -> inspect.Signature:
    """Evaluate a signature's annotations, after dropping the first `skip` and those in `omit`."""
    signature, source = signature_of(function), _annotated_by(function)
    module = getattr(source, "__globals__", {})
    names = _type_parameters(source)
    written = functools.cache(lambda: _written_signature(_unwrapped(function)))

    def resolved(each: inspect.Parameter) -> inspect.Parameter:
        hint = _resolve(
            each.annotation, module, names, lambda: written().parameters[each.name].annotation
        )
        return each.replace(annotation=hint)

    kept = [each for each in list(signature.parameters.values())[skip:] if each.name not in omit]
    returns = _resolve(
        signature.return_annotation, module, names, lambda: written().return_annotation
    )
    return inspect.Signature([*map(resolved, kept)], return_annotation=returns)


def return_hint(function: Callable[..., object]) -> object:
    """Evaluate a callable's return annotation alone, which is much quicker than its signature."""
    source: Any = _annotated_by(function)
    if not inspect.isfunction(source) or source.__name__ == "__init__":
        return Any
    annotation = _annotations(source).get("return", Any)
    if type(annotation) is type or annotation is Any:
        return annotation
    names = _type_parameters(source)
    return _resolve(
        annotation, source.__globals__, names, lambda: _written_annotations(source)["return"]
    )


def field_hints(cls: type) -> dict[str, object]:
    """Evaluate the annotations of a class and of its bases, each in its own module."""
    return {name: hint for base in reversed(cls.__mro__) for name, hint in _own_hints(base).items()}


def evaluated(owner: object, attribute: str) -> object:
    """Read the value of a `type` alias or the bound of a type variable, which are lazy."""
    try:
        annotation = getattr(owner, attribute)
    except Exception as error:
        return Unresolved(repr(owner), str(error))
    return _resolve(annotation, _module_of(owner), {}, lambda: repr(owner))


def _own_hints(cls: type) -> dict[str, object]:
    nested = {name: each for name, each in vars(cls).items() if isinstance(each, type)}
    module = _module_of(cls)
    local = {name: each for name, each in nested.items() if name not in module}
    names = {cls.__name__: cls, **local, **_type_parameters(cls)}
    return {
        name: _resolve(annotation, module, names, lambda: _written_annotations(cls)[name])  # noqa: B023
        for name, annotation in _annotations(cls).items()
        if not name.startswith("__")
    }


def _resolve(
    annotation: object, module: dict[str, Any], names: dict[str, Any], written: Callable[[], object]
) -> object:
    if annotation is inspect.Parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, module, names, include_extras=True)["it"]
    except Exception as error:
        text = written()
        return Unresolved(getattr(text, "__forward_arg__", None) or str(text), str(error))


def _unwrapped(function: Callable[..., object]) -> Callable[..., object]:
    """`update_wrapper` on a partial would hide which arguments the partial has bound."""
    inner = inspect.unwrap(function, stop=_has_own_signature)
    if isinstance(inner, functools.partial):
        return functools.partial(_unwrapped(inner.func), *inner.args, **inner.keywords)
    return typing.cast(Callable[..., object], inner)


def _has_own_signature(function: object) -> bool:
    bound = isinstance(function, functools.partial | types.MethodType)
    return bound or hasattr(function, "__signature__")


def _annotated_by(function: Any) -> object:
    """Find the `def` whose annotations are in a callable's signature."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _annotated_by(function.func)
    if isinstance(function, types.MethodType):
        return _annotated_by(function.__func__)
    if inspect.isroutine(function):
        return function
    method = "__init__" if isinstance(function, type) else "__call__"
    inner = getattr(function, method)
    return _annotated_by(inner) if inspect.isroutine(inner) else function


def _module_of(owner: object) -> dict[str, Any]:
    return getattr(sys.modules.get(owner.__module__), "__dict__", {})


def _type_parameters(owner: object) -> dict[str, Any]:
    return {each.__name__: each for each in getattr(owner, "__type_params__", ())}
