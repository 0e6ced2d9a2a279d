"""Stands in for a member of one object, in one thread, for a while.

No class is changed: the object moves to a subclass and back. Replica threads share layers and
take turns mid-step, so each thread sees only its own hooks.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_accum._support import scoped
from keras_accum._support.aliases import Context, Function, Hook

# A member's name, and the class whose own version of it is meant, if not the object's.
_Member = tuple[str, type | None]

_lock = threading.Lock()
_active: dict[int, tuple[type, list[_Member]]] = {}


@contextlib.contextmanager
def intercept(target: object, name: str, hook: Hook, of: type | None = None) -> Iterator[None]:
    """Within the block, `target.name(*args)` calls `hook(original, *args)`.

    For a property, `original` is a function that reads it. An inner hook hides an outer one.
    With `of`, the hook stands in for that base class's member, which `super()` leads to.
    """
    member = name, of
    with scoped.setting((id(target), member), hook):
        try:
            _reclass(target, list.append, member)
            yield
        finally:
            _reclass(target, list.remove, member)


def replacing(target: object, name: str, function: Function) -> Context:
    """Like `intercept`, for a function that has no use for the original."""
    return intercept(target, name, lambda _, /, *args, **kwargs: function(*args, **kwargs))


def intercept_each(
    targets: Iterable[object], name: str, hook: Hook, of: type | None = None
) -> Context:
    """Like `intercept`, for several objects. The hook gets the object ahead of the original."""
    return together(*(intercept(each, name, functools.partial(hook, each), of) for each in targets))


@contextlib.contextmanager
def together(*blocks: Context) -> Iterator[None]:
    """Enters all of these blocks in order, as nested `with` statements would."""
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block)
        yield


def own_class(target: object) -> Any:
    """Returns the class that the object has when no hook is on it."""
    with _lock:
        return _active.get(id(target), (type(target),))[0]


def _reclass(
    target: object, change: Callable[[list[_Member], _Member], None], item: _Member
) -> None:
    with _lock:
        base, members = _active.setdefault(id(target), (type(target), []))
        change(members, item)
        if not members:
            del _active[id(target)]
        new = _subclass(base, frozenset(members)) if members else base
        object.__setattr__(target, "__class__", new)


@functools.cache
def _subclass(base: type, members: frozenset[_Member]) -> type:
    def derive(bases: tuple[type, ...], owner: type | None) -> type:
        source = owner or below
        dispatchers = {name: _dispatcher(source, (name, of)) for name, of in members if of is owner}
        return type(base.__name__, bases, {"__module__": base.__module__, **dispatchers})

    below = base
    for owner in {of for _, of in members if of}:
        shim = derive((owner,), owner)
        below = shim if below is owner else type(base.__name__, (below, shim), {})
    return derive((below,), None)


def _dispatcher(base: type, item: _Member) -> Any:
    member = getattr(base, item[0])
    function = member.fget if isinstance(member, property) else member
    assert function is not None

    @functools.wraps(function)
    def dispatch(self: Any, /, *args: object, **kwargs: object) -> Any:
        original = functools.partial(function, self)
        hook = scoped.current((id(self), item))
        return hook(original, *args, **kwargs) if hook else original(*args, **kwargs)

    return member.getter(dispatch) if isinstance(member, property) else dispatch
