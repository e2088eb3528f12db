"""The statements that programs are made of. Each step gives the text of one, which eager may still turn down.

Every op takes whole numbers to whole numbers, so that results can be compared exactly.
"""

import torch

from .arguments import DTYPES, INDEX


def _axis(draft, x):
    ndim = draft.example(x).ndim
    return draft.rng.randrange(-ndim, ndim) if ndim else 0


def _subscript(draft, x):
    def part(axis):
        last = f"{x}.shape[{axis}] - 1"
        return draft.rng.choice([":", ":", "0", "1", "-1", "1:", ":-1", ":2", "::2", "1::2", f":{last}", last])

    return ", ".join(map(part, range(draft.rng.randint(1, max(draft.example(x).ndim, 1)))))


def _number(draft):
    return draft.rng.choice([-2, -1, 2, 3])


def view(draft):
    x = draft.pick()
    axis, other = _axis(draft, x), _axis(draft, x)
    return draft.assign(
        *[f"{x}[{_subscript(draft, x)}]"] * 6,
        *[f"{x}.transpose({axis}, {other})", f"{x}.mT", f"{x}.movedim({axis}, {other})"],
        *[f"{x}.view(-1)", f"{x}.view_as({x})", f"{x}.unsqueeze({axis})", f"{x}.squeeze({axis})"],
        *[f"{x}.detach()", f"{x}.detach()", f"{x}.expand_as({draft.pick()})"],
        *[f"{x}.expand(2, *{x}.shape)", f"{x}.diagonal()", f"{x}.narrow({axis}, 1, 1)", f"{x}.unfold({axis}, 2, 2)"],
        *[f"{x}.chunk(2, {axis})[1]", f"{x}.unbind({axis})[-1]", f"{x}.split(2, {axis})[0]"],
    )


def view_or_copy(draft):
    x = draft.pick()
    return draft.assign(f"{x}.reshape(-1)", f"{x}.flatten(-2)", f"{x}.contiguous()", f"{x}.reshape({x}.shape[::-1])")


def pointwise(draft):
    x = draft.pick()
    y = draft.partner(x)
    return draft.assign(
        *[f"{x} + {y}", f"{x} - {y}", f"{x} * {y}"] * 2,
        *[f"{x} * {_number(draft)}", f"{x} + {_number(draft)}", f"{x} + {x}.shape[-1]", f"-{x}", f"{x} > {y}"],
        *[f"{x}.abs()", f"{x}.relu()", f"{x}.clone()", f"torch.where({x} > 0, {x}, {y})", f"torch.maximum({x}, {y})"],
        *[f"{x}.masked_fill({y} > 0, 2)", f"torch.ones_like({x})", f"{x}.new_zeros({x}.shape)"],
    )


def cast(draft):
    x = draft.pick()
    return draft.assign(f"{x}.float()", f"{x}.to({draft.rng.choice(DTYPES)})", f"{x}.type_as({draft.pick()})")


def reduction(draft):
    x = draft.pick()
    axis, keeps = _axis(draft, x), draft.rng.random() < 0.6
    return draft.assign(
        *[f"{x}.sum({axis}, keepdim={keeps})"] * 3, f"{x}.sum()", f"{x}.amax({axis}, {keeps})", f"{x}.cumsum({axis})"
    )


def movement(draft):
    x = draft.pick()
    axis, y = _axis(draft, x), draft.partner(x)
    return draft.assign(
        *[f"torch.cat([{x}, {y}], {axis})", f"torch.stack([{x}, {y}], {axis})", f"F.pad({x}, (1, 0))"],
        *[f"{x}.flip({axis})", f"{x}.roll(1, {axis})", f"{x}.tril()"],
        *[f"{x}[{INDEX}]", f"{x}.index_select({axis}, {INDEX})"],
    )


def torch_call(draft):
    x = draft.pick(torch.is_floating_point)
    y = draft.partner(x)
    return draft.assign(
        *[f"{x} @ {y}.type_as({x}).mT", f"F.linear({x}.float(), {y}.float())", f"{x}.mT @ {x}"] * 2,
        *[f"twice({x})", f"{x}.sort(dim={_axis(draft, x)}, stable=True)[0]"],
    )


def write(draft):
    x = draft.pick_target()
    y, number, part = draft.source_for(x), _number(draft), _subscript(draft, x)
    rank = draft.example(y.removesuffix(".clone()")).ndim
    statement = draft.rng.choice(
        [
            *[f"{x}.add_({y})", f"{x}.mul_({number})", f"{x}.copy_({y})", f"{x}[{part}] = {number}"] * 2,
            *[f"{x}.mul_({y})", f"{x}.zero_()", f"{x}.fill_({number})", f"{x}.relu_()", f"{x}.clamp_(-1, 2)"],
            *[f"{x}[{part}] += {number}", f"{x}[{part}] = {y}[{part}]", f"{x}.masked_fill_({y} > 0, {number})"],
            *[f"{x}[{INDEX}] = {number}", f"{x}[{INDEX}] += {y}[:2]", f"{x}.index_add_(0, {INDEX}, {y}[:2])"],
            *[f"{x}.index_copy_(0, {INDEX}, {y}[:2])", f"{x}.index_fill_({_axis(draft, x)}, {INDEX}, {number})"],
            *[f"{x}.index_put_(({INDEX} * 0,), {y}[:2], accumulate=True)", f"{x}[..., {INDEX}] = {y}[..., :2]"],
            f"{x}[0] += {y}[1].sum(); {x}[1] = {x}[0]; {x}[{part}] *= {number}",
            *[f"torch.add({y}, {number}, out={x})", f"{x}.cumsum_({_axis(draft, x)})", f"{x}.tril_()"],
            *([f"{x}[{y} > 0] = {number}"] if rank else []),  # torch reads a mask of no axes
            *([f"{x}[{y}[..., 0] > 0] = {y}.flatten(0, -2)[0].detach() * 2"] if rank > 1 else []),
            *[f"{x}.masked_scatter_({y} > 0, {x} * {number})", f"{x}.fill_diagonal_({number})"],
            *[f"{x}.diagonal({number}, -1, 0).add_({number})", f"{x}.diagonal().copy_({y}.diagonal() * 2)"],
            f"torch._foreach_mul_([{x}], {number})",
        ]
    )
    if draft.example(x).requires_grad:
        return f"with torch.no_grad(): {statement}" if draft.rng.random() < 0.2 else statement
    return f"add_one_({x})" if draft.rng.random() < 0.08 else statement


def reshape_in_place(draft):
    x = draft.pick()
    return draft.rng.choice([f"{x}.unsqueeze_(0)", f"{x}.transpose_(0, -1)"]) if x[0] == "v" else None


def by_item(draft):
    if not draft.uses_dynamo:
        return None
    x, place = draft.pick_target(), f"{INDEX}[{draft.rng.randrange(2)}].item()"
    place = draft.rng.choice([place, place, f"{place} - 2"])
    return draft.rng.choice(
        [
            draft.assign(f"{x}[{place}]", f"{x}.select(-1, {place}) * 2", f"{x}[{place} :] + 1", f"{x} * ({place})"),
            f"{x}[{place}] = {draft.source_for(x)}[0]",
            # Dynamo fails on this if it needs a gradient.
            None if draft.example(x).requires_grad else f"{x}.select(-1, {place}).add_(1)",
            f"{x}[: {place}] = 2",
        ]
    )


def graph_break(draft):
    return "torch._dynamo.graph_break()" if draft.uses_dynamo and draft.program.body else None


WEIGHTS = {
    view: 24,
    view_or_copy: 7,
    pointwise: 20,
    cast: 7,
    reduction: 5,
    movement: 5,
    torch_call: 10,
    write: 24,
    reshape_in_place: 1,
    by_item: 2,
    graph_break: 1,
}
