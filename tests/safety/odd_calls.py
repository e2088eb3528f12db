"""Calls everything public with arguments that make no sense. Any exception will do but an InternalError."""

import contextlib
import io
import random
import warnings

import torch

import nvfuser
import nvfuser_direct as direct
from nvfuser import _C

# These would write files, or change the process for later calls.
SKIPPED = {"serialize", "deserialize", "enable_automatic_serialization"}
CALLS_FOR_EACH_FUSION = 30


def public_callables(owner):
    names = getattr(owner, "__all__", None) or dir(owner)
    members = ((name, getattr(owner, name, None)) for name in names if not name.startswith("_") and name not in SKIPPED)
    return [(name, member) for name, member in members if callable(member)]


def direct_world(stack):
    other = direct.Fusion()
    with direct.FusionGuard(other):
        foreign = direct.define_tensor([-1, -1])
    fd = stack.enter_context(direct.FusionDefinition())
    x, scalar = fd.define_tensor([-1, -1], contiguity=True), fd.define_scalar()
    y = fd.ops.mul(x, scalar)
    total = fd.ops.sum(y, [1])
    fd.add_output(total)
    nodes = [x, y, total, scalar, y.axis(0), y.definition(), y.domain()]
    owners = [*nodes, fd, fd.fusion, direct, direct.idm.IdModel(fd.fusion), *[direct.ops, direct.schedule] * 4]
    return owners, [*nodes, x, y, total, foreign, other, fd.fusion, [x, y], [foreign], [x, None]]


def handles_world(stack):
    with nvfuser.FusionDefinition() as done:
        foreign = done.define_tensor([-1, -1])
        done.add_output(done.ops.neg(foreign))
    fd = stack.enter_context(nvfuser.FusionDefinition())
    x, scalar = fd.define_tensor([-1, -1]), fd.define_scalar()
    return [fd, done, done.sched, nvfuser, *[fd.ops] * 4], [x, x, x, scalar, x.shape(), foreign, [x, x], done]


def plain_values():
    x = torch.ones(3, 4)
    numbers = [0, 0, 1, 1, -1, 2, -3, 33, 2**31, 2**63 - 1, -(2**63), 2**64, 0.5, float("nan"), 1j, True]
    lists = [[], [0], [1], [1, 0], [-1, -1], [0, 0], [2**62, 2**62], [None], [[]], [True, False], {0: 1}, {5: -9}]
    enums = [nvfuser.DataType.Null, nvfuser.DataType.Int, nvfuser.DataType(200), direct.ParallelType.block_x]
    enums += [direct.MemoryType.shared, direct.SchedulerType.reduction]
    return [None, None, "", "%s{}", x, [x], [x, 2.0], *numbers, *lists, *enums]


def main(first_seed, fusions):
    """Prints each call before it makes it, and at the end how many of them returned."""
    warnings.simplefilter("ignore")
    returned = 0
    for seed in range(first_seed, first_seed + fusions):
        chance = random.Random(seed)
        with contextlib.ExitStack() as stack:
            owners, values = (direct_world if seed % 3 else handles_world)(stack)
            plain = plain_values()
            for _ in range(CALLS_FOR_EACH_FUSION):
                name, function = chance.choice(public_callables(chance.choice(owners)))
                arguments = [
                    chance.choice(chance.choice([values, plain])) for _ in range(chance.choice([0, 1, 1, 2, 2, 3, 4]))
                ]
                shown = [each if isinstance(each, int | float) else type(each).__name__ for each in arguments]
                print(f"{seed}: {name}{shown}", flush=True)
                try:
                    with contextlib.redirect_stdout(io.StringIO()):
                        function(*arguments)
                    returned += 1
                except _C.InternalError:
                    raise
                except Exception:
                    pass
    print(returned)
