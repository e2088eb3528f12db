"""Random schedules: one that an author might write, and then some changes that nobody would."""

import contextlib

from nvfuser_direct import MemoryType, ParallelType, schedule

FACTORS = [1, 2, 2, 3, 4, 4, 4, 5, 8, 8, 16, 32]
BLOCKS = [ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z]
THREADS = [ParallelType.block_x, ParallelType.block_y, ParallelType.block_z]
LOOPS = [ParallelType.serial, ParallelType.serial, ParallelType.unroll, ParallelType.unswitch]
MEMORIES = [MemoryType.shared, MemoryType.shared, MemoryType.shared, MemoryType["global"]]


class Scheduler:
    def __init__(self, fusion, random):
        self.fusion, self.random = fusion, random

    def chance(self, probability):
        return self.random.random() < probability

    def computed(self):
        return [tensor for tensor in self.fusion.all_tvs() if tensor.definition() is not None]

    def run(self):
        self.add_caches()
        sizes = {tensor: len(tensor.get_logical_domain()) + self.random.random() for tensor in self.computed()}
        reductions = [tensor for tensor in sizes if any(axis.is_reduction() for axis in tensor.get_loop_domain())]
        reference = max(reductions if reductions and self.chance(0.7) else sizes, key=sizes.get)
        for _ in range(self.random.randint(0, 5)):
            self.transform(reference)
        if vectorizes := self.chance(0.35) and len(reference.get_loop_domain()) > 0:
            reference.split(-1, self.random.choice([2, 4, 4, 8]))
        schedule.transform_like(reference)
        for tensor in reductions:
            partial = self.rfactor(tensor) if self.chance(0.5) else tensor
            reference = partial if tensor is reference else reference
        self.bind(reference, leaves_last=vectorizes)
        schedule.parallelize_like(reference)
        for tensor in self.computed():
            is_copy = tensor.definition().op_name() == "set"
            if vectorizes and tensor.get_loop_domain() and self.chance(0.7 if is_copy else 0.15):
                tensor.axis(-1).parallelize(ParallelType.vectorize)
            if self.chance(0.2):
                self.attempt(self.move, tensor)
        for _ in range(self.random.choice([0, 0, 0, 1, 2, 4])):
            self.attempt(self.disturb, self.random.choice(self.computed()))
        self.inline(reference)

    def attempt(self, action, *arguments):
        """A call that is refused must leave a fusion that still gives its results."""
        with contextlib.suppress(Refusal):
            refusing(action, *arguments)

    def add_caches(self):
        for tensor in self.fusion.all_tvs():
            if self.chance(0.5 if tensor.definition() is None else 0.05):
                self.attempt(tensor.cache_after)
        for tensor in self.fusion.outputs():
            if self.chance(0.6):
                self.attempt(tensor.cache_before if self.chance(0.8) else tensor.cache_fork)

    def transform(self, tensor):
        count = len(tensor.get_loop_domain())
        if count == 0:
            return
        first, second = self.random.randrange(count), self.random.randrange(count)
        kind = self.random.random()
        if kind < 0.45:
            self.attempt(tensor.split, first, self.random.choice(FACTORS), self.chance(0.8))
        elif kind < 0.75:
            self.attempt(tensor.merge, first, first + 1 if self.chance(0.8) else second)
        elif kind < 0.9:
            self.attempt(tensor.reorder, {first: second})
        else:
            self.attempt(lambda: tensor.split(first, self.random.choice([2, 4, 8])).swizzle(second, first + 1))

    def rfactor(self, tensor):
        reduced = [position for position, axis in enumerate(tensor.get_loop_domain()) if axis.is_reduction()]
        if len(reduced) < 2:
            return tensor
        return tensor.rfactor(self.random.sample(reduced, self.random.randrange(1, len(reduced))))

    def bind(self, tensor, leaves_last):
        blocks, threads = (self.random.sample(types, 3) for types in (BLOCKS, THREADS))
        for position, axis in enumerate(tensor.get_loop_domain()[: -1 if leaves_last else None]):
            if blocks and self.chance(0.6 if position == 0 else 0.12):
                axis.parallelize(blocks.pop())
            elif threads and self.chance(0.45):
                axis.parallelize(threads.pop())
            else:
                axis.parallelize(self.random.choice(LOOPS))

    def move(self, tensor):
        tensor.set_memory_type(self.random.choice(MEMORIES))
        if self.chance(0.4):
            axes = tensor.get_loop_domain() if self.chance(0.5) else tensor.get_logical_domain()
            tensor.set_allocation_domain(self.random.sample(axes, len(axes)), True)

    def disturb(self, tensor):
        axes = tensor.get_loop_domain()
        kind = self.random.random()
        if kind < 0.3 or not axes:
            self.transform(tensor)
        elif kind < 0.55:
            self.random.choice(axes).parallelize(
                self.random.choice([*BLOCKS, *THREADS, *LOOPS, ParallelType.vectorize])
            )
        elif kind < 0.85:
            # Other threads take its elements, which shared memory can hand over.
            for axis in axes:
                if axis.get_parallel_type() in THREADS:
                    axis.parallelize(ParallelType.serial)
            self.transform(tensor)
            free = [axis for axis in tensor.get_loop_domain() if axis.get_parallel_type() not in BLOCKS]
            for axis, threads in zip(self.random.sample(free, len(free)), THREADS[:2], strict=False):
                axis.parallelize(threads)
            self.move(tensor)
        else:
            consumer = self.random.choice(self.computed())
            tensor.compute_at(consumer, self.random.randint(0, len(consumer.get_loop_domain())))

    def inline(self, reference):
        kind = self.random.random()
        if kind < 0.55:
            schedule.inline_most()
        elif kind < 0.75:
            schedule.inline_at(reference, self.random.randint(0, len(reference.get_loop_domain())), best_effort=True)
        elif kind < 0.92:
            for tensor in self.random.sample(self.computed(), len(self.computed())):
                self.attempt(tensor.inline_at, self.random.randint(0, len(tensor.get_loop_domain())), self.chance(0.7))


class Refusal(Exception):
    pass


def refusing(action, *arguments):
    """Raise Refusal for an error that the compiler meant to give. Any other is a fault."""
    try:
        return action(*arguments)
    except RuntimeError as error:
        if "a bug in nvfuser" in str(error):
            raise
        raise Refusal(str(error)) from None
