"""Every norm of a compiled model gives a padded or masked row what torch's CUDA kernels give it."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_equal, dtype_name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_norms_and_variances_of_constant_rows_are_zero(dtype):
    def norms(x):
        return (
            F.layer_norm(x, [100]),
            F.group_norm(x, 3),
            F.instance_norm(x),
            F.batch_norm(x, None, None, training=True),
            x.var(2),
            x.std((0, 2)),
            torch.var_mean(x, 2)[1] - x[..., 0],
        )

    values = torch.tensor([1000.1, 1.7e9, torch.finfo(dtype).min], dtype=dtype, device=DEVICE)
    for result in torch.compile(norms, backend="nvfuser", fullgraph=True)(values[:, None].repeat(2, 1, 100)):
        assert_equal(result, torch.zeros_like(result))
