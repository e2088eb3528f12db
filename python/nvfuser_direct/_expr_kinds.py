"""Upstream has a class for each kind of Expr. Here every one is an Expr, and these serve `isinstance`."""

from nvfuser._C import Expr


class _Kind(type):
    _op_name: str

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Expr) and instance.op_name() == cls._op_name


class Split(metaclass=_Kind):
    _op_name = "split"


class Merge(metaclass=_Kind):
    _op_name = "merge"


class BroadcastOp(metaclass=_Kind):
    _op_name = "broadcast"


class ReshapeOp(metaclass=_Kind):
    _op_name = "reshape"


class SqueezeOp(metaclass=_Kind):
    _op_name = "squeeze"
