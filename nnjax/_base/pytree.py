"""Frozen, keyword-only dataclasses that are pytrees."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

from nnjax._base.types import PyTree

T = TypeVar("T")

_Options = tuple[tuple[str, object], ...]  # the name and value of each static field


def static(*, default: object = dataclasses.MISSING) -> Any:
    """Declares a field that is part of the tree's structure, not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(
    eq_default=False,
    kw_only_default=True,
    frozen_default=True,
    field_specifiers=(static,),
)
def pytree(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen, keyword-only dataclass and registers it with JAX.

    It does not use `jax.tree_util.register_dataclass`. On JAX 0.10.2, that gives equal treedefs
    to two classes with the same number of fields, and `jit` then confuses them.
    """
    init = "__init__" not in vars(cls)
    record: Any = dataclasses.dataclass(init=init, frozen=True, kw_only=True, eq=False)(cls)
    fields = dataclasses.fields(record)
    statics = [field.name for field in fields if field.metadata.get("static")]
    children = [field.name for field in fields if field.name not in statics]
    keys = [jax.tree_util.GetAttrKey(name) for name in children]

    def flatten(node: T) -> tuple[list[PyTree], _Options]:
        options = tuple((name, getattr(node, name)) for name in statics)
        return [getattr(node, name) for name in children], options

    def flatten_with_keys(
        node: T,
    ) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], _Options]:
        values, options = flatten(node)
        return list(zip(keys, values, strict=True)), options

    def unflatten(options: _Options, values: Iterable[PyTree]) -> T:
        node = object.__new__(cls)
        vars(node).update(zip(children, values, strict=True))
        vars(node).update(options)
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def same_structure(a: PyTree, b: PyTree) -> bool:
    first: object = jax.tree.structure(a)
    return bool(first == jax.tree.structure(b))


def public(cls: type[T]) -> type[T]:
    """Makes a pytree class pickle and serialize under its public name, `nnjax.<class>`.

    Stored pickles and `jax.export` functions then still load after a private module has moved.
    """
    cls.__module__ = "nnjax"
    name = f"nnjax.{cls.__name__}"
    if issubclass(cls, tuple):
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=name,
            serialize_auxdata=_dump_options,
            deserialize_auxdata=_load_options,
        )
    return cls


def _dump_options(options: _Options) -> bytes:
    return json.dumps(dict(options), default=lambda scalar: scalar.item()).encode()


def _load_options(data: bytes) -> _Options:
    options = json.loads(data).items()
    return tuple((name, tuple(v) if isinstance(v, list) else v) for name, v in options)
