"""Random schedules with TMA tiles, swizzles and rings, of graphs whose rows TMA can mostly move."""

import math
import re

import torch

from nvfuser_direct import LoadStoreOpType, MemoryType, ParallelType, schedule

from .exact_graphs import MOST_ELEMENTS, ExactGraph
from .schedules import BLOCKS, THREADS, Scheduler

TMA, SERIAL = ParallelType.tma, ParallelType.serial
BYTES = {"Half": 2, "Float": 4, "Int32": 4, "Int": 8, "Double": 8}


class TiledGraph(ExactGraph):
    stored_types = (torch.float16, torch.float16, torch.int32, torch.float32, torch.int64, torch.float64)
    output_types = (torch.float16, torch.int32, torch.int32, torch.int64, torch.int64)

    def first_shape(self):
        while True:
            outer = self.random.choices(
                [1, 2, 3, 5, 8, 8, 16, 24, 33, 40], k=self.random.choice([0, 1, 1, 1, 1, 2, 2, 3, 4])
            )
            rows = [8, 16, 24, 32, 40, 64, 72, 128, 264] if outer else [1, 3, 100, 257, 1001, 1024, 4099]
            if math.prod(shape := [*outer, self.random.choice(rows)]) <= MOST_ELEMENTS:
                return shape

    def steps(self):
        often = {self.unary: 6, self.binary: 8, self.stretched: 4, self.reduce: 2, self.normalize: 2, self.permute: 2}
        return {step: weight / 4 for step, weight in super().steps().items()} | often

    def laid_out(self, tensor):
        if tensor.ndim > 1 and self.random.random() < 0.15:  # rows with gaps between them
            return torch.cat([tensor, tensor.new_zeros(*tensor.shape[:-1], 8)], -1)[..., :-8]
        return super().laid_out(tensor) if self.random.random() < 0.4 else tensor


def extent_of(axis):
    """It is 0 unless the definition knows it."""
    found = re.match(r"\w\{(\d+)\}", str(axis))
    return int(found[1]) if found else 0


def threads_of(tensor):
    return {axis.get_parallel_type() for axis in tensor.get_loop_domain()} & {*THREADS}


def bytes_of(tensor):
    return BYTES.get(re.match(r"T\d+_(\w+)", str(tensor))[1], 1)


def origin_of(axis, tensor):
    """The position in memory of the last logical axis that it comes of."""
    while axis.definition() is not None and not any(axis is each for each in tensor.get_logical_domain()):
        axis = axis.definition().inputs()[-1]
    return next(i for i, each in enumerate(tensor.get_allocation_domain()) if each is axis)


class TileScheduler(Scheduler):
    def run(self):
        self.add_copies()
        computed = self.computed()
        reference = max(computed, key=lambda tensor: len(tensor.get_logical_domain()) + self.random.random())
        self.specializes = self.chance(0.4)
        outer = self.cut_tiles(reference)
        schedule.transform_like(reference)
        schedule.parallelize_like(reference)
        # The binding has marked the tile in every tensor, and only the copies keep it.
        tiles = {tensor: [a for a in tensor.get_loop_domain() if a.get_parallel_type() == TMA] for tensor in computed}
        for axis in (axis for tile in tiles.values() for axis in tile):
            axis.parallelize(SERIAL)
        for shared, copy in [*zip(self.loads, self.loads, strict=True), *self.stores]:
            self.attempt(self.lay_out, shared, tiles[shared], copy, tiles[copy])
        self.deal_out(reference, outer)
        if self.chance(0.15):
            self.attempt(self.disturb, self.random.choice(computed))
        if self.chance(0.75):
            for tensor in reversed(computed):
                tensor.inline_at(min(outer, len(tensor.get_loop_domain())), best_effort=True)
            if self.chance(0.7):
                schedule.inline_most([tensor for tensor in computed if tensor not in self.plain] or computed)
        else:
            self.inline(reference)
        self.add_rings()

    def copies(self):
        return [*self.loads, *(copy for _, copy in self.stores)]

    def add_copies(self):
        self.loads, self.stores, self.plain = [], [], []
        needed = {operand for tensor in self.computed() for operand in tensor.definition().inputs()}
        for tensor in self.fusion.inputs():
            if tensor not in needed or not tensor.get_logical_domain():
                continue
            if self.chance(0.75 if len(tensor.get_logical_domain()) > 1 or not self.loads else 0.2):
                self.loads.append(tensor.cache_after(LoadStoreOpType.tma))
                self.loads[-1].set_memory_type(MemoryType.shared)
                if self.chance(0.3):
                    is_narrow = bytes_of(tensor) == 2
                    self.loads[-1].cache_after(LoadStoreOpType.load_matrix if is_narrow else LoadStoreOpType.set)
            elif self.chance(0.7):
                self.plain.append(tensor.cache_after())
                self.plain[-1].set_memory_type(self.random.choice([MemoryType.shared, MemoryType.local]))
        for tensor in self.fusion.outputs():
            if tensor.definition() is not None and self.chance(0.5):
                self.stores.append((tensor.cache_before(LoadStoreOpType.tma), tensor))
                self.stores[-1][0].set_memory_type(MemoryType.shared)

    def cut_tiles(self, tensor):
        """Put the axes of a tile last, and return how many come before them."""
        while len(tensor.get_loop_domain()) > 1 and self.chance(0.15):
            self.attempt(tensor.merge, self.random.randrange(len(tensor.get_loop_domain()) - 1))
        if tensor.get_loop_domain() and self.chance(0.08):
            tensor.split(-1, self.random.choice([8, 16, 32]))
        tile = []
        for position in reversed(range(len(tensor.get_loop_domain()))):
            is_innermost, kind = not tile, self.random.random()
            if kind < (0.92 if is_innermost else 0.5):
                tensor.split(
                    position, self.random.choice([8, 16, 32, 32, 64, 64, 256] if is_innermost else [2, 4, 8, 8, 8, 16])
                )
                if not is_innermost and self.chance(0.15):
                    tensor.split(position + 1, self.random.choice([2, 2, 3]))
                tile.append(tensor.axis(position + 1))
                if self.chance(0.05):
                    tile.append(tensor.split(position, 2).axis(position + 1))
            elif is_innermost or kind < 0.6:
                tile.append(tensor.axis(position))
        loops = tensor.get_loop_domain()
        places = [i for i, axis in enumerate(loops) if any(axis is each for each in tile)]
        outer = len(loops) - len(places)
        tensor.reorder({place: outer + i for i, place in enumerate(places)})
        for _ in range(self.random.randint(0, 2) if outer else 0):
            position = self.random.randrange(outer)
            if self.chance(0.5):
                tensor.split(position, self.random.choice([2, 3, 4]), self.chance(0.6))
            elif position + 1 < outer:
                self.attempt(tensor.merge, position)
            outer = len(tensor.get_loop_domain()) - len(places)
        blocks = self.random.sample(BLOCKS, 3)
        for position, axis in enumerate(tensor.get_loop_domain()):
            if position >= outer:
                axis.parallelize(TMA)
            elif blocks and not axis.is_reduction() and self.chance(0.5 if position == 0 and outer > 1 else 0.15):
                axis.parallelize(blocks.pop())
            elif position > 0 and self.chance(0.12):
                axis.parallelize(ParallelType.unroll)
        return outer

    def lay_out(self, shared, tile, copy, copied_tile):
        """Store the tile in the order of the global tensor, perhaps swizzled, and bind the copy's axes."""
        if copy is not shared:
            for axis in copied_tile:
                axis.parallelize(SERIAL if axis.is_broadcast() else TMA)
        logical, loops = shared.get_logical_domain(), shared.get_loop_domain()
        first = len(loops) - len(tile)
        if self.chance(0.97) and logical:
            places = [next(i for i, each in enumerate(loops) if each is axis) for axis in tile]
            places.sort(key=lambda place: origin_of(loops[place], shared))
            shared.reorder({place: first + i for i, place in enumerate(places)})
        rows = extent_of(shared.axis(-1)) * bytes_of(shared) // 16 if len(tile) > 1 else 0
        if (rows in (2, 4, 8) and self.chance(0.8)) or (rows > 1 and self.chance(0.03)):
            shared.split(-1, 16 // bytes_of(shared)).split(-3, max(8 // rows, 1)).split(-4, rows).swizzle(-4, -2)
        shared.set_allocation_domain(shared.get_loop_domain(), True)
        if copy is not shared:
            return
        for axis in shared.get_loop_domain()[first:]:
            axis.parallelize(SERIAL if axis.is_broadcast() else TMA)
        if first > 0 and shared.axis(first - 1).get_parallel_type() == SERIAL and self.chance(0.12):
            shared.axis(first - 1).parallelize(self.random.choice([*THREADS, *THREADS[2:] * 4]))

    def deal_out(self, reference, outer):
        """Give the threads the elements of a tile."""
        others = [tensor for tensor in self.computed() if tensor not in self.copies()]
        if not others:
            return
        if reference in self.copies():
            reference = max(others, key=lambda tensor: len(tensor.get_logical_domain()))
        if len(reference.get_loop_domain()) <= outer:
            return
        if vectorizes := self.chance(0.25):
            reference.split(-1, self.random.choice([2, 4]))
        last = len(reference.get_loop_domain()) - 1 - vectorizes
        if last > outer and self.chance(0.5):
            self.attempt(reference.merge, last - 1)
            last = len(reference.get_loop_domain()) - 1 - vectorizes
        across = self.random.choice([32, 64, 128, 128, 256] if self.specializes else [8, 24, 32, 64])
        reference.split(last, across)
        if has_two := (self.specializes and across < 128) or self.chance(0.2):
            reference.split(last, max(128 // across, 1) if self.specializes else 2)
        schedule.transform_like(reference, others)
        reference.axis(last + 1 + has_two).parallelize(ParallelType.block_x)
        if has_two:
            reference.axis(last + 1).parallelize(ParallelType.block_y)
        schedule.parallelize_like(reference, -1, others)
        # Where loops could not follow, shared memory hands the elements over.
        for tensor in others:
            readers = [use.output(0) for use in tensor.uses() if use.output(0) in others]
            if any(threads_of(reader) != threads_of(tensor) for reader in readers) and self.chance(0.8):
                self.attempt(tensor.set_memory_type, MemoryType.shared)
        for tensor in others if vectorizes else []:
            if tensor.definition().op_name() == "set" and tensor.get_loop_domain() and self.chance(0.6):
                tensor.axis(-1).parallelize(ParallelType.vectorize)

    def add_rings(self):
        stages = self.random.choice([2, 2, 3, 4, 5])
        distance = self.random.randrange(-stages, stages)
        along = self.random.choice([*THREADS, THREADS[0]])
        registers = self.random.choice([None, None, None, (24, 256), (40, 232)])
        for tensor in self.loads + self.plain if self.specializes or self.chance(0.6) else []:
            if self.chance(0.15):
                continue
            if self.specializes and tensor in self.loads:
                self.attempt(schedule.warp_specialize, tensor, stages, distance, along, registers)
            elif not self.specializes or self.chance(0.2):
                self.attempt(tensor.circular_buffer, stages, distance)
