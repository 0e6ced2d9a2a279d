"""Stands in for a member of one object, in one thread, for a while.

No class is changed: the object moves to a subclass and back. Replica threads share layers and
take turns mid-step, so each thread sees only its own hooks.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_hooks = threading.local()
_lock = threading.Lock()
_active: dict[int, tuple[type, list[str]]] = {}


@contextlib.contextmanager
def intercept(target: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Sends `target.name(*args)` to `hook(original, *args)`.

    For a property, `original` is a function that reads it. An inner hook hides an outer one.
    """
    hooks, key = vars(_hooks), f"{id(target)}.{name}"
    outer = hooks.get(key)
    try:
        hooks[key] = hook
        _reclass(target, list.append, name)
        yield
    finally:
        _reclass(target, list.remove, name)
        if outer is None:
            del hooks[key]
        else:
            hooks[key] = outer


def _reclass(target: Any, change: Callable[[list[str], str], None], name: str) -> None:
    with _lock:
        base, names = _active.setdefault(id(target), (type(target), []))
        change(names, name)
        if not names:
            del _active[id(target)]
        new = _subclass(base, frozenset(names)) if names else base
        object.__setattr__(target, "__class__", new)


@functools.cache
def _subclass(base: type, names: frozenset[str]) -> type:
    members = {name: _dispatcher(base, name) for name in names}
    return type(base.__name__, (base,), {"__module__": base.__module__, **members})


def _dispatcher(base: type, name: str) -> Any:
    member = getattr(base, name)
    function = member.fget if isinstance(member, property) else member
    assert function is not None

    @functools.wraps(function)
    def dispatch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(function, self)
        hook = vars(_hooks).get(f"{id(self)}.{name}")
        return hook(original, *args, **kwargs) if hook else original(*args, **kwargs)

    return member.getter(dispatch) if isinstance(member, property) else dispatch
