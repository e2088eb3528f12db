"""The arguments of a program's calls: where each lies in memory, and what changes from one call to the next."""

import math
from dataclasses import dataclass, replace

import torch

from .program import Call

FLOATS = [torch.float32] * 5 + [torch.bfloat16] * 2 + [torch.float16, torch.float64]
DTYPES = [*FLOATS, *FLOATS, torch.int64, torch.int32, torch.bool]
SHAPES = ["nm"] * 6 + ["mm", "mm", "mn", "m", "m", "knm", "knm", "n1", ""]
LAYOUTS = ["whole"] * 4 + ["rows", "rows", "strided", "strided", "transposed", "stepped"]
CHANGES = ["values", "offsets", "offsets", "sizes", "sizes", "sizes", "sharing", "sharing", "layouts", "mode"]
INDEX = "index"


@dataclass(frozen=True)
class Argument:
    name: str
    axes: str
    dtype: torch.dtype
    history: str
    """"none", "leaf", or "computed" for one that needs a gradient and can be written."""
    layout: str
    offset: int
    host: int | None
    """The earlier argument in whose memory it can lie."""


@dataclass(frozen=True)
class Setting:
    arguments: list[Argument]
    sizes: dict[str, int]
    shares: bool
    mode: str


def _sizes(rng):
    return {"1": 1} | {axis: rng.choice([2, 3, 3, 4, 4, 5, 6] * 3 + [1]) for axis in "knm"}


def _mode(rng):
    return rng.choice(["grad"] * 6 + ["no_grad", "inference_mode"])


def _first_setting(rng):
    arguments, trains, aliases = [], rng.random() < 0.35, rng.random() < 0.3
    for place in range(rng.choice([1, 2, 2, 2, 3])):
        dtype = rng.choice(DTYPES)
        history = rng.choice(["none", "leaf", "computed"]) if trains and dtype.is_floating_point else "none"
        argument = Argument(
            "abc"[place], rng.choice(SHAPES), dtype, history, rng.choice(LAYOUTS), rng.randrange(3), None
        )
        if place and aliases and rng.random() < 0.8:
            host = arguments[0]
            axes = host.axes if rng.random() < 0.7 else argument.axes
            argument = replace(host, name=argument.name, axes=axes, offset=argument.offset, host=0)
            argument = replace(argument, history="none") if rng.random() < 0.2 else argument
        arguments.append(argument)
    return Setting(arguments, _sizes(rng), rng.random() < 0.7, "grad" if trains else _mode(rng))


def _changed(rng, setting):
    match rng.choice(CHANGES):
        case "offsets":
            return replace(setting, arguments=[replace(x, offset=rng.randrange(3)) for x in setting.arguments])
        case "layouts":
            return replace(setting, arguments=[replace(x, layout=rng.choice(LAYOUTS)) for x in setting.arguments])
        case "sizes":
            axis = rng.choice("nm")
            return replace(setting, sizes=rng.choice([_sizes(rng), setting.sizes | {axis: setting.sizes[axis] + 1}]))
        case "sharing":
            return replace(setting, shares=not setting.shares)
        case "mode":
            return replace(setting, mode=_mode(rng))
    return setting


def _placed(shape, layout, offset):
    """The shape of a memory, and the text that takes a view of `shape` out of it."""
    if layout == "whole":
        return shape, ""
    if not shape:
        return (3,), f"[{offset}]"
    if layout == "transposed":
        return shape[::-1], f".permute{(*reversed(range(len(shape))),)}"
    if layout == "rows":
        return (shape[0] + 2, *shape[1:]), f"[{offset}:{offset + shape[0]}]"
    if layout == "stepped":
        return (*shape[:-1], 2 * shape[-1] + 1), f"[..., {offset}:{offset + 2 * shape[-1] - 1}:2]"
    return tuple(size + 2 for size in shape), f"[{', '.join(f'{offset}:{offset + size}' for size in shape)}]"


def _setup(rng, setting):
    lines, memories = [], {}
    for place, argument in enumerate(setting.arguments):
        shape = tuple(setting.sizes[axis] for axis in argument.axes)
        whole, view = _placed(shape, argument.layout, argument.offset)
        if setting.shares and argument.host is not None:
            room, end = memories[argument.host], argument.offset + math.prod(shape)
            if whole == room or end <= math.prod(room):
                view = view if whole == room else f".view(-1)[{argument.offset}:{end}].view({shape})"
                lines.append(f"{argument.name} = m{argument.host}{view}{'.detach()' * (argument.history == 'none')}")
                continue
        memories[place] = whole
        made = f"values({whole}, {argument.dtype}, {rng.randrange(100)})"
        if argument.history != "none" and setting.mode != "inference_mode":
            lines.append(f"leaf{place} = {made}.requires_grad_()")
            made = f"leaf{place}" if argument.history == "leaf" else f"leaf{place}.clone()"
        lines += [f"m{place} = {made}", f"{argument.name} = m{place}{view}"]
    return [*lines, f"{INDEX} = places({rng.randrange(2)})"]


def random_calls(rng, can_reset):
    """The names of the arguments that hold values, and one to three calls."""
    setting, calls = _first_setting(rng), []
    for number in range(rng.choice([1, 1, 2, 2, 2, 3])):
        setting = _changed(rng, setting) if number else setting
        calls.append(Call(_setup(rng, setting), setting.mode, can_reset and number > 0 and rng.random() < 0.3))
    return [argument.name for argument in setting.arguments], calls
