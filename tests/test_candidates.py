"""Every candidate that the planner offers for a kernel gives the right result."""

import pytest
import torch
from norms import softmax, standardize
from safety.plan_kinds import CASES, Case, small_gpu
from support import DEVICE, assert_close, define, execute, run_on_reference, shrunken_target

from nvfuser import _C


def normalize_channels(ops, x, *statistics):
    for each in statistics:
        x = ops.add(ops.mul(x, each), each)
    return x


def fixed(choices):
    constraints = _C.Constraints()
    constraints.fix(choices)
    return constraints


# A workload of each family, and of each way to hold a row.
WORKLOADS = {
    "pointwise": CASES["flat"],
    "pointwise_rows": CASES["broadcast"],
    "pointwise_columns": Case("nothing is reduced", normalize_channels, [(70, 32), (32,), (32,), (32,)]),
    "transpose": Case("transposed", CASES["transposed"].body, [(72, 136), (136, 72)]),
    "inner_reduction": Case("in registers", lambda ops, x: standardize(ops, x, [1]), [(5, 1003)], small_gpu(1, 2)),
    "streamed_inner_reduction": CASES["read_back"],
    "outer_reduction": Case("of the grid", lambda ops, x: softmax(ops, x, 0), [(1000, 40)], small_gpu(9)),
    "inner_outer_reduction": CASES["column_totals"],
    "scan": CASES["scan"],
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_candidate_runs_rightly(name):
    case = WORKLOADS[name]
    if not case.fits_the_device:
        pytest.skip("needs sm_90")
    inputs = case.inputs()
    target = shrunken_target(**case.limits) if case.limits else _C.target_of(0 if DEVICE == "cuda" else -1)
    expected = run_on_reference(case.body, inputs)
    candidates = case.definition(inputs)._executor.candidates(inputs, target)
    sources = set()
    for choices in candidates:
        fd = define(case.body, inputs, target=target, constraints=fixed(choices))
        try:
            assert_close(
                execute(fd, inputs), expected, rtol=1e-2 if inputs[0].dtype == torch.bfloat16 else 1e-4, atol=1e-4
            )
        except AssertionError as error:
            pytest.fail(f"{choices}: {error}")
        sources.add(fd.last_cuda_code())
    assert len(sources) > 1


def test_choices_for_another_workload_are_refused():
    short, long = (torch.ones(4, length, device=DEVICE) for length in (64, 4096))
    target = _C.Target("sm_75")
    fd = define(lambda ops, x: ops.sum(x, [1]), [short])
    choices = fd._executor.candidates([short], target)[0]
    other = define(lambda ops, x: ops.sum(x, [1]), [long], constraints=fixed(choices))
    with pytest.raises(RuntimeError, match="breaks the rule that persistent blocks cover a whole row"):
        other.execute([long])
