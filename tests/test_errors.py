"""A bad definition or argument gets an error that names it, what was expected and what came."""

import pytest
import torch
from support import assert_equal, define, execute, on_both_evaluators, sample

from nvfuser import DataType, FusionDefinition

# The message, and a mistake made with a Float tensor of sizes (4, 6) and an Int tensor of size 3.
BAD_OPS = {
    "add: the operands have sizes 6 and 3 on axis 1": lambda ops, x, i: ops.add(x, i),
    "where: the condition must be Bool, but got Float": lambda ops, x, i: ops.where(x, x, x),
    "cast: expected a data type, but got DataType.Null": lambda ops, x, i: ops.cast(x, DataType.Null),
    "sum: axis 2 is out of range for a tensor of rank 2": lambda ops, x, i: ops.sum(x, [2]),
    "sum: axis 1 is given twice": lambda ops, x, i: ops.sum(x, [1, -1]),
    "prod: expected at least one axis to reduce, but got none": lambda ops, x, i: ops.prod(x, []),
    "max: dtype must be DataType.Null, but got Int": lambda ops, x, i: ops.max(x, dtype=DataType.Int),
    "var: expected a floating or complex tensor, but got Int": lambda ops, x, i: ops.var(i, [0]),
    "var_mean: correction must not be negative, but got -1": lambda ops, x, i: ops.var_mean(x, [0], -1),
    "size: axis -3 is out of range for a tensor of rank 2": lambda ops, x, i: x.size(-3),
    "broadcast: expected one False for each .* 2 axes, but got": lambda ops, x, i: ops.broadcast(x, [True, False]),
    "broadcast_in_dim: .* 2 axes, but got": lambda ops, x, i: ops.broadcast_in_dim(x, [4, 6], [0]),
    "expand: axis 0 has size 4, so it cannot be expanded to 5": lambda ops, x, i: ops.expand(x, [5, 6]),
    "expand: expected at least 2 sizes, but got 1": lambda ops, x, i: ops.expand(x, [6]),
    "permute: expected 2 axes, but got": lambda ops, x, i: ops.permute(x, [0]),
    "permute: axis 0 is given twice": lambda ops, x, i: ops.permute(x, [0, 0]),
    "squeeze: expected size 1 on axis 1, but got 6": lambda ops, x, i: ops.squeeze(x, [1]),
    "reshape: at most one size may be -1": lambda ops, x, i: ops.reshape(x, [-1, -1]),
    "reshape: expected sizes of -1 or more, but got -2": lambda ops, x, i: ops.reshape(x, [-2, 12]),
    "reshape: .* must hold integers, but got the Double": lambda ops, x, i: ops.reshape(x, [2.5, 12]),
    "slice: expected 2 starts, .* but got 1": lambda ops, x, i: ops.slice(x, [0], [1]),
    "slice: expected a positive stride on axis 0, but got 0": lambda ops, x, i: ops.slice(i, [0], [1], [0]),
    "slice: a constant start must not be negative, but got -1": lambda ops, x, i: ops.slice(i, [-1], [1]),
    "slice: the end 1 is below the start 2 on axis 0": lambda ops, x, i: ops.slice(i, [2], [1]),
    "pad: expected pairs of widths .*, but got 3": lambda ops, x, i: ops.pad(x, [1, 1, 1]),
    "pad: a tensor of dtype Int cannot hold the Double value 0.5": lambda ops, x, i: ops.pad(i, [1, 1], 0.5),
    "cat: expected at least one tensor, but got none": lambda ops, x, i: ops.cat([]),
    "cat: expected .* one rank and dtype, but got rank 2 Float and rank 1 Int": lambda ops, x, i: ops.cat([x, i]),
    "gather: the index must hold integers, but got Float": lambda ops, x, i: ops.gather(x, x, 0),
    "gather: expected an index of the operand's rank 2, but got rank 1": lambda ops, x, i: ops.gather(x, i, 0),
    r"stride_order: .* 0 to 1 once, but got \[0, 0\]": lambda ops, x, i: ops.stride_order(x, [0, 0]),
    "full: sizes must not be negative, but got -1": lambda ops, x, i: ops.full([-1], 0, DataType.Int),
    "iota: step must not be 0": lambda ops, x, i: ops.iota(3, 0, 0),
    "iota: dtype Int cannot hold the Double start 0.5": lambda ops, x, i: ops.iota(3, 0.5),
}
BAD_CALLS = {
    "add: expected 2 operands, but got 1": lambda ops, x, i: ops.add(x),
    "add: operand 1 must be a tensor, a scalar or a number, but got str 'one'": lambda ops, x, i: ops.add(x, "one"),
    "mul: operand 1 .* but got a torch tensor; declare it with": lambda ops, x, i: ops.mul(x, torch.ones(1)),
    "cast: dtype must be a DataType, but got dtype torch.float16": lambda ops, x, i: ops.cast(x, torch.half),
    "sum: arg must be a tensor, but got float 1.0": lambda ops, x, i: ops.sum(1.0),
    "sum: dims must be an int or a list of ints, but got float 0.5": lambda ops, x, i: ops.sum(x, 0.5),
    "sum: .*'axes'; it takes arg, dims": lambda ops, x, i: ops.sum(x, axes=[0]),
    "sum: expected dim or dims, but got both": lambda ops, x, i: ops.sum(x, dims=[0], dim=0),
    "add_output: output must be a tensor, .* but got NoneType": lambda ops, x, i: None,
}
# Mistakes that show only once the sizes are known.
BAD_SIZES = {
    r"add: operand 1 has sizes \[3\], but another has size 6": lambda ops, x, i: ops.add(x, i),
    r"reshape: sizes \[5, -1\] do not fit the 24 elements": lambda ops, x, i: ops.reshape(x, [5, -1]),
    r"squeeze: expected size 1 on axis 0, but got sizes \[4, 6\]": lambda ops, x, i: ops.squeeze(x, [0]),
    "expand: axis 0 has size 3, so it cannot be expanded to 6": lambda ops, x, i: ops.expand(i, [x.size(1)]),
    "pad: widths -2 and -2 trim more than the 3 elements": lambda ops, x, i: ops.pad(i, [-2, -2]),
    r"cat: .* only on axis 0, but got \[4, 6\] and \[6, 4\]": lambda ops, x, i: ops.cat([x, ops.permute(x, [1, 0])]),
    "slice: .* within 0 to 3 on axis 0, but got 0 to 9": lambda ops, x, i: ops.slice(i, [0], [9], None, True),
    r"iota: sizes must not be negative, but got \[-1\]": lambda ops, x, i: ops.iota(ops.sub(i.size(0), 4)),
    "iota: the size .* divides by zero": lambda ops, x, i: ops.iota(ops.div(1, ops.sub(i.size(0), 3))),
}


@pytest.fixture
def operands():
    return [sample(4, 6), sample(3, dtype=torch.int64)]


@pytest.mark.parametrize("message", BAD_OPS)
def test_bad_op(operands, message):
    with pytest.raises(RuntimeError, match=message):
        define(BAD_OPS[message], operands, static_sizes=True)


@pytest.mark.parametrize("message", BAD_CALLS)
def test_argument_of_the_wrong_type(operands, message):
    with pytest.raises(TypeError, match=message):
        define(BAD_CALLS[message], operands)


@on_both_evaluators
@pytest.mark.parametrize("message", BAD_SIZES)
def test_bad_run_time_size(operands, message, evaluate):
    with pytest.raises(RuntimeError, match=message):
        evaluate(BAD_SIZES[message], operands)


BAD_DECLARATIONS = {
    "expected sizes of -1 or more, but got .*-2": {"shape": [-2]},
    "expected 2 contiguity flags, one for each axis, but got 1": {"shape": [-1, -1], "contiguity": [True]},
    "expected a stride_order of 2 entries, but got": {"shape": [-1, -1], "stride_order": [0]},
    "is_cpu is for tensors of rank 0, but this one has rank 1": {"shape": [-1], "is_cpu": True},
}


@pytest.mark.parametrize("message", BAD_DECLARATIONS)
def test_bad_declaration(message):
    with pytest.raises(RuntimeError, match=message), FusionDefinition() as fd:
        fd.define_tensor(**BAD_DECLARATIONS[message])


BAD_INPUTS = {
    "expected 2 inputs, but got 1": lambda x: [x],
    "input 0: expected a tensor, but got the number 1.5": lambda x: [1.5, 1],
    "input 0: expected rank 2, but got rank 1": lambda x: [x[0], 1],
    "input 0: expected dtype Float, but got Double": lambda x: [x.double(), 1],
    r"input 0: expected size 6 on axis 1, but got sizes \[6, 4\]": lambda x: [x.view(6, 4), 1],
    r"input 0: axis 0 is declared contiguous, so expected stride 6, .* strides \[12, 1\]": lambda x: [x[::2], 1],
    "input 0: expected .* on the CPU or a CUDA device, but got .* on meta": lambda x: [x.to("meta"), 1],
    "input 0: expected a dense tensor .* but got one with layout torch.sparse_coo": lambda x: [x.to_sparse(), 1],
    "input 1: expected a scalar of dtype Int, but got a tensor": lambda x: [x, x],
    "input 1: expected a scalar of dtype Int, but got the float 0.5": lambda x: [x, 0.5],
    "expected an integer that fits in 64 bits, but got 18446744073709551616": lambda x: [x, 2**64],
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_is_refused_after_a_good_call_and_spoils_nothing(message):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.define_tensor([-1, 6], contiguity=True), fd.define_scalar(DataType.Int)))
    x = sample(4, 6)
    execute(fd, [x, 1])
    with pytest.raises(RuntimeError, match=message):
        fd.execute(BAD_INPUTS[message](x))
    assert_equal(execute(fd, [x, 2]), x + 2)


def test_input_that_is_no_tensor_or_number():
    with pytest.raises(TypeError, match=r"input 0: expected .*, but got .*str"):
        define(lambda ops, x: x, [sample(2)]).execute(["one"])


def test_a_run_time_size_of_1_does_not_stretch():
    fd = define(lambda ops, a, b: ops.add(a, b), [sample(3), sample(3)])
    with pytest.raises(RuntimeError, match=r"add: .* stretches only if it is declared with size 1"):
        fd.execute([sample(3), sample(1)])


def test_unknown_target():
    with pytest.raises(RuntimeError, match=r"expected a target among .*sm_90.*, but got 'hopper'"):
        define(lambda ops, x: ops.neg(x), [sample(2)]).compile_for([sample(2)], "hopper")


def test_unknown_op():
    with pytest.raises(AttributeError, match="there is no op named 'sqare'"):
        FusionDefinition().ops.sqare()


def test_value_of_another_definition():
    with FusionDefinition() as first:
        x = first.define_tensor([-1])
    with pytest.raises(RuntimeError, match=r"neg: .* belongs to another fusion"), FusionDefinition() as second:
        second.ops.neg(x)


def test_using_a_definition_at_the_wrong_time():
    fd = FusionDefinition()
    with pytest.raises(NotImplementedError, match="is not defined"):
        fd.execute([])
    with fd:
        x = fd.define_tensor([-1])
        fd.add_output(x)
        with pytest.raises(RuntimeError, match="still being defined"):
            fd.execute([sample(2)])
    with pytest.raises(RuntimeError, match=r"neg: .* only inside its `with` block"):
        fd.ops.neg(x)
    with pytest.raises(RuntimeError, match="defined already"), fd:
        pass
