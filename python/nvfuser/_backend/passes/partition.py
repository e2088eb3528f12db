"""Splitting a joint graph into forward and backward, with torch's min-cut choice of what to save."""

from __future__ import annotations

from typing import Any

from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from ..common.donation import mark_donated
from .attention import skip_copies_around_attention
from .batched_padding import pad_batched_products
from .channels_last import keep_images_channels_last
from .chunking import budget_of, recompute_wide_products
from .complex_pairs import split_complex_values
from .one_hots import compare_for_one_hots, skip_sums_of_one_hots
from .patches import multiply_patches
from .pooling import expand_max_pools
from .recomputing import save_copies_of_inputs, save_draws, save_what_is_matched
from .reloading import reload_every_op
from .saved_values import save_before_overwriting, save_random_states_among_tensors
from .views import respell_views, save_bases_of_views
from .zeros import keep_constant_gradients_in_backward


def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    budget = budget_of(joint.graph)
    split_complex_values(joint.graph)
    skip_copies_around_attention(joint.graph)
    pad_batched_products(joint.graph)
    respell_views(joint.graph)
    keep_images_channels_last(joint.graph)
    multiply_patches(joint.graph)
    if budget < 1:
        compare_for_one_hots(joint.graph)
    skip_sums_of_one_hots(joint.graph)
    save_what_is_matched(joint.graph)
    save_copies_of_inputs(joint.graph)
    save_draws(joint.graph)
    keep_constant_gradients_in_backward(joint.graph)
    expand_max_pools(joint.graph)
    if budget < 1:
        recompute_wide_products(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    save_bases_of_views(forward, backward, options["num_fwd_outputs"])
    save_random_states_among_tensors(forward, backward)
    save_before_overwriting(forward, options["num_fwd_outputs"])
    mark_donated(forward, backward, options["num_fwd_outputs"])
    reload_every_op(backward)
    # The graph may be pruned and compiled again when the setting has gone.
    backward.nvfuser_budget = budget  # type: ignore[assignment]
    return forward, backward
