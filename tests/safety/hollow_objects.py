"""Calls each function of the compiled module with None, or an object whose `__init__` never ran, in each place."""

import contextlib
import itertools

import nvfuser_direct as direct
from nvfuser import _C

# Each builds its object.
CONSTRUCTORS = {"__init__", "__setstate__"}


def methods_of(cls):
    for name, member in vars(cls).items():
        for function in (member.fget, member.fset) if isinstance(member, property) else [member]:
            if type(function).__name__ in ("instancemethod", "builtin_function_or_method") and name != "__new__":
                yield name, function


def attempt(name, function, *arguments):
    """Whether it returned."""
    print(name, [type(each).__name__ for each in arguments], flush=True)
    with contextlib.suppress(TypeError, RuntimeError, ValueError, IndexError, AttributeError):
        function(*arguments)
        return True
    return False


def main():
    """Prints each call before it makes it, and at the end how many it made."""
    classes = [each for each in vars(_C).values() if isinstance(each, type) and type(each) is type(_C.Fusion)]
    calls = 0
    with direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        for cls in classes:
            for name, method in methods_of(cls):
                if name in CONSTRUCTORS or name in ("__doc__", "__members__", "_pybind11_conduit_v1_"):
                    continue
                for rest in [], [0], [x], [[], None], [0, 0], [x, x]:
                    calls += 2
                    attempt(f"{cls.__name__}.{name}", method, None, *rest)
                    has_returned = attempt(f"{cls.__name__}.{name}", method, cls.__new__(cls), *rest)
                    assert not has_returned or name in ("__eq__", "__ne__"), "it read an empty object"
        hollow = _C.TensorView.__new__(_C.TensorView)
        choices = [None, [None], hollow, x, 0, [0]]
        functions = [
            *methods_of(_C.ops),
            *((name, each.__get__(x)) for name, each in methods_of(_C.TensorView) if hasattr(each, "__get__")),
        ]
        functions += [(name, each.__get__(fd.fusion)) for name, each in methods_of(_C.Fusion)]
        for name, function in functions:
            for count in (1, 2, 3):
                for arguments in itertools.product(choices, repeat=count):
                    if name not in CONSTRUCTORS and any(each is odd for each in arguments for odd in choices[:3]):
                        calls += 1
                        attempt(name, function, *arguments)
    print(calls)
