#pragma once

// The thresholds that were fitted by measurement on Hopper, each with its unit and its reason.

#include <cstdint>

namespace nvfuser::fitted {

// ---- Rewriting the graph

/// One block scans a row, so a few rows of at least this length are cut into stretches.
constexpr int64_t kLongScan = 1 << 16;  // elements
/// With this many, whole rows keep enough blocks busy.
constexpr int64_t kFewScannedRows = 128;  // rows
/// A stretch of this length is one or two tiles of a block.
constexpr int64_t kScanStretch = 1 << 12;  // elements
/// One kernel reads runs of reduced elements of this length well enough in vectors.
constexpr int64_t kLongReducedRun = 32;  // elements
/// Runs that are read singly must be this long for one kernel to do.
constexpr int64_t kLongOddReducedRun = 256;  // elements
/// A block holds this many in registers, so the blocks of a first step need not combine their results.
constexpr int64_t kFirstStepRows = 256;  // rows
/// A reduction that is written back in another order than it is read gains by two steps even with this few.
constexpr int64_t kLeastReorderedRows = 32;  // rows
/// With fewer, the second step of a reduction costs more than the first saves.
constexpr int64_t kLeastFirstStepRows = 64;  // rows
/// A smaller reduction does not repay a second launch.
constexpr int64_t kLeastTwoStepElements = 7 << 10;  // elements for each SM
/// A longer cat becomes a tree of them, so that no one kernel has to read every piece.
constexpr int64_t kMostCatPieces = 16;  // tensors
/// A kernel that inlines more functions of hundreds of instructions compiles slowly.
constexpr int64_t kMostLongFunctions = 12;  // calls
/// The same holds for this many functions of tens of instructions.
constexpr int64_t kMostFunctions = 64;  // calls

// ---- Partitioning

/// Recomputing a value is weighed against loading it, which counts as this much.
constexpr int64_t kLoadCost = 4;  // operations
/// A shared value that costs more is computed once, and stored if need be.
constexpr int64_t kMostToRepeat = 48;  // operations
/// Any value that costs more is an anchor, which also bounds the depth of evaluation.
constexpr int64_t kMostToInline = 256;  // operations
/// The pieces of a cat are branches, and NVRTC is slow over more than this: about 95 tensors.
constexpr int64_t kMostToJoin = 384;  // operations
/// Each reshape that divides multiplies them in an offset, so they must be bounded.
constexpr int64_t kMostMentions = 128;  // uses of one coordinate
/// A new reader of a tensor tries to join only its latest readers, which keeps merging linear.
constexpr int64_t kSiblingsTried = 4;  // kernels
/// A larger kernel takes longer to compile than a launch saves.
constexpr int64_t kMostOperations = 1024;  // operations
/// More would overfill the kernel's parameter space.
constexpr int64_t kMostTensors = 48;  // tensors
/// A piece of a cat or the check of an index counts as this much, since NVRTC is slow over branches.
constexpr int64_t kBranchSize = 8;  // operations
/// A thread has registers for this much of the partial sums of outer reductions.
constexpr int64_t kMostPartialBytes = 16;  // bytes for each column

// ---- Sharing a launch. These follow from the cost of a launch, about 2 microseconds, and are not yet fitted.

/// A longer kernel gains nothing from sharing its launch, and has registers to lose by taking its arguments from a
/// table.
constexpr int64_t kMostBundledBytes = 16 << 20;  // bytes moved
/// Pointwise work and reductions to one number have registers to spare, so they share up to this size.
constexpr int64_t kMostBundledRunBytes = 256 << 20;  // bytes moved
/// All of a bundle's results are alive together, so larger intermediates are made in their turn.
constexpr int64_t kMostBundledIntermediateBytes = 256 << 10;  // bytes
/// More would take longer to compile together than apart, on several cores.
constexpr int64_t kMostBundledTexts = 4;  // kinds of task
/// A kernel of up to this size takes little longer than its launch.
constexpr int64_t kMostInUnlikeTask = 128 << 10;  // elements
/// A table has room for at least this many tasks of a kind that repeats, so that few counts need a kernel of their own.
constexpr int64_t kLeastTableRoom = 8;  // tasks
/// A block of a bundled reduction takes this many, so that large and small tensors spread evenly over the SMs.
constexpr int64_t kBundledTiles = 4;  // tiles

// ---- Cats. These follow from counts of instructions, and are not yet fitted.

/// For fewer, testing each piece costs no more than searching a table.
constexpr int64_t kLeastTabledPieces = 4;  // tensors
/// A warp reads the entries of different pieces one after another, so it should meet few in its elements.
constexpr int64_t kMostPiecesInWarp = 4;  // tensors
constexpr int64_t kElementsInWarp = 128;  // elements

// ---- Lengths that vary. These tell the widths of a model from the lengths of its sequences.

/// A model's widths are multiples of this, but for perhaps one.
constexpr int64_t kRoundWidth = 128;  // elements
/// One fusion serves no more widths than this.
constexpr int64_t kMostFixedWidths = 5;  // lengths of row

// ---- Choosing rows and columns

/// Shorter runs in another order are left to the cache.
constexpr int64_t kShortestTransposed = 16;  // elements
/// Each takes a tile of shared memory, and more would limit the blocks on an SM.
constexpr int64_t kMostTransposed = 3;  // tensors
/// A shorter innermost axis would leave too much of a block idle as a row of its own.
constexpr int64_t kShortestRagged = 1000;  // elements
/// This many small operands are worth keeping in registers while a thread goes down the columns.
constexpr int64_t kManyRepeated = 3;  // tensors
/// They must repeat at least this often, along runs of at least this length.
constexpr int64_t kShortestRepeated = 32;  // elements
/// An operand is small if the result is this many times its size.
constexpr int64_t kSmallShare = 16;  // ratio of bytes

// ---- Blocks and threads

/// Most kernels do best with it, since many such blocks share an SM.
constexpr int64_t kSmallBlock = 128;  // threads
/// It serves long rows, and threads that each move little.
constexpr int64_t kMediumBlock = 256;  // threads
/// It serves where fewer blocks mean fewer exchanges, or a row must stay in one block.
constexpr int64_t kLargeBlock = 512;  // threads
/// Blocks start at a limited rate, so each must move this much to keep up with memory.
constexpr int64_t kLeastBlockBytes = 6 << 10;  // bytes
/// No supported GPU holds fewer, and more gain nothing.
constexpr int64_t kMostBlocksPerSm = 16;  // blocks
/// Below this, a kernel gives up unrolling for more threads.
constexpr int64_t kBusyThreads = 512;  // threads for each SM
/// In this range, a reduction that would crowd the SMs doubles its threads, and so runs as one nearly full wave.
constexpr int64_t kLeastDoubledThreads = 700;  // threads for each SM
constexpr int64_t kMostDoubledThreads = 1024;  // threads for each SM
/// With this many, a kernel runs in so many waves that instructions matter more than latency.
constexpr int64_t kManyThreads = 4096;  // threads for each SM
/// If this many threads prefetch their first tiles, memory stays busy between two kernels. More do no better.
constexpr int64_t kEarlyThreads = 1024;  // threads for each SM
/// Loads of this much hide the latency of memory.
constexpr int64_t kBytesInFlight = 64;  // bytes for each thread
/// Unrolling further only costs registers and time to compile.
constexpr int64_t kMostUnroll = 8;  // vectors
/// Unrolled code is what takes the time to compile.
constexpr int64_t kMostUnrolledOperations = 4096;  // operations
/// Single elements are bound by instructions, so fewer shuffles matter more than whole lines.
constexpr int64_t kLeastScalarThreads = 4;  // threads for each row
/// A thread takes up to this many of a short row that cannot be read in vectors.
constexpr int64_t kMostScalarUnroll = 20;  // elements
/// One thread takes a whole row of up to this length. Beyond it, each load of a warp touches too many cache lines.
constexpr int64_t kMostInOwnRow = 12;  // elements
/// In a shorter run, its two ragged ends cost more than vectors save.
constexpr int64_t kLongVectorRun = 16;  // vectors
/// A tile of this size has whole cache lines both ways, and several fit an SM.
constexpr int64_t kTransposedBytes = 16 << 10;  // bytes
/// A smaller transpose has too few large tiles to spread evenly over the SMs.
constexpr int64_t kSmallTranspose = 32 << 10;  // elements for each SM
/// A block that reduces its rows can also transpose an operand if a thread has no more than this.
constexpr int64_t kMostTransposedInRow = 56;  // elements for each thread
/// Up to this many fit in kLightRegisters.
constexpr int64_t kFewTransposedInRow = 32;  // elements for each thread
/// Where short rows move through shared memory as one run, a thread takes about this many.
constexpr int64_t kElementsOfRun = 16;  // elements
/// A written row whose length is in this range is quicker peeled, since its vectors nearly fill eight threads.
constexpr int64_t kShortestPeeledLine = 40;  // elements
constexpr int64_t kLongestPeeledLine = 71;   // elements
/// A longer row is as quick with its ends peeled.
constexpr int64_t kLongestRowOfRun = 100;  // elements
/// A smaller reduction passes nothing through shared memory.
constexpr int64_t kLeastDealtElements = 4 << 10;  // elements for each SM
/// A single pass over few rows is quickest as one tile, if a thread has no more than this. Where each SM has a row,
/// twice as many are.
constexpr int64_t kMostLoneUnroll = 5;  // vectors
/// With this many in a row's last pass, a thread has registers for half as many steps.
constexpr int64_t kManyLoads = 6;  // loads for each element
/// This many guarded loads are taken for a window.
constexpr int64_t kLeastWindow = 5;  // loads
/// Where a user fixes other choices, a thread takes this many before more threads are called on.
constexpr int64_t kComfortableUnroll = 16;  // vectors
/// A user may ask for up to this many; more would spill for certain.
constexpr int64_t kMostFixedUnroll = 64;  // vectors

// ---- Registers

/// Keeping more between passes would leave too few threads on an SM.
constexpr int64_t kPersistentBytes = 128;  // bytes for each thread
/// Blocks that share a streamed row should run as one wave, so they are capped at this.
constexpr int64_t kStreamingRegisters = 64;  // registers
/// Those that stream single elements need no more than this, and more of them keep more loads in flight.
constexpr int64_t kScalarRegisters = 40;  // registers
/// This is enough for a few partial sums beside a row, and lets three medium blocks share an SM.
constexpr int64_t kLightRegisters = 80;  // registers
/// This is enough for many accumulators, and lets two medium blocks share an SM.
constexpr int64_t kManyRegisters = 128;  // registers
/// The partial sums of this many fit in kLightRegisters.
constexpr int64_t kFewOwnColumns = 16;  // columns for each thread
/// The partial sums of this many fit in kManyRegisters.
constexpr int64_t kMostOwnColumns = 24;  // columns for each thread
/// A thread takes this many of a wide row, since that lets fewer blocks share the row.
constexpr int64_t kMostOwnColumnsOfWideRow = 32;  // columns for each thread
/// A warp reads an odd row in longer stretches if its threads take as few as this.
constexpr int64_t kLeastOddColumns = 5;  // columns for each thread
/// This many single elements and their partial sums fit in kLightRegisters.
constexpr int64_t kFewOddColumns = 12;  // columns for each thread
/// A persistent kernel takes about this many, and then these for each vector that it loads and each operand that its
/// rows share.
constexpr int64_t kBaseRegisters = 18;    // registers
constexpr int64_t kVectorRegisters = 3;   // registers
constexpr int64_t kOperandRegisters = 4;  // registers
/// A block that deals out this much in shared memory keeps more loads in flight if it may have kLightRegisters.
constexpr int64_t kManyDealtBytes = 28;  // bytes for each thread
/// A value that costs this much is worth extra registers between passes.
constexpr int64_t kExpensiveValue = 24;  // operations for each element
/// A function of the maths library counts as this much towards that.
constexpr int64_t kMathFunctionCost = 10;  // operations

// ---- Reductions and shared memory

/// An H100's memory is slower than this, and an H200's is quicker.
constexpr int64_t kQuickMemory = 30'000'000'000;  // bytes a second for each SM
/// With fewer, a block's partial sums are too large a share of the traffic.
constexpr int64_t kLeastRowsPerBlock = 4;  // rows
/// Odd columns are so slow to sum apart that this many do.
constexpr int64_t kLeastOddRowsPerBlock = 2;  // rows
/// Blocks that ask for less than memory delivers in this time gain by prefetching, and others lose up to a tenth. It
/// was fitted to the backward passes of norms on an H100.
constexpr int64_t kNanosecondsInFlight = 1800;  // nanoseconds
/// Regrouping costs another barrier, which this many repay.
constexpr int64_t kManyPartials = 32;  // accumulators times warps
/// Larger clusters cannot fill the GPU evenly, so this many share a row through the grid.
constexpr int64_t kLeastGridSplit = 4;  // blocks for each row
/// A block that keeps its row in shared memory leaves this much for its reductions.
constexpr int64_t kExchangeBytes = 512;  // bytes
/// Asynchronous copies of this much keep memory busy.
constexpr int64_t kStagedBytesInFlight = 48 << 10;  // bytes for each SM
/// A streamed outer reduction that also writes takes two cache lines side by side if it is this wide.
constexpr int64_t kWideOuterReduction = 256;  // vectors
/// A smaller result stays in L2 until neighbouring blocks have written all parts of its sectors.
constexpr int64_t kLeastSplitSectors = 64 << 10;  // elements for each SM
/// A thread that sums several operands down a column takes up to this many at once.
constexpr int64_t kMostSummedUnroll = 6;  // vectors
/// Heavy threads are worth halving in an outer reduction of up to this size, which has only a wave or two.
constexpr int64_t kFewOuterBlocks = 6;  // blocks for each SM
/// A block with no more spends most of its time combining online accumulators, so narrower vectors are quicker.
constexpr int64_t kFewStreamedTiles = 3;  // tiles
/// The last tiles of a staged row may leave this share of its blocks' turns empty, before the tiles are made smaller.
constexpr int64_t kMostIdlePercent = 5;  // percent
/// Beyond this width, one large block on an SM gains by leaving half the partial sums of two medium ones.
constexpr int64_t kWidePartialSums = 1024;  // columns
/// A deeper pipeline only takes room from the tiles that stay for later passes.
constexpr int64_t kMostTilesAhead = 4;  // tiles
/// A streamed variance moves its pivot to the mean so far this often, which bounds its error at little cost.
constexpr int64_t kElementsBetweenPivots = 32;  // elements for each thread

// ---- Products of few rows. These were fitted to whole layers on an H200.

/// Up to this many, reading the weights takes longer than multiplying by them.
constexpr int64_t kMostProductRows = 64;  // rows
/// With more, staging the input takes longer than fusing saves, unless the weight is small or has to be converted.
constexpr int64_t kFewProductRows = 16;  // rows
/// A weight of up to this size is small.
constexpr int64_t kSmallProductBytes = 8 << 20;  // bytes
/// The library streams at least 5% more quickly. Beyond this, that is more than the launches that fusing saves.
constexpr int64_t kMostProductBytes = 192 << 20;  // bytes
/// Each takes a lane's loads and accumulators. A gate has two, and so has a rotation.
constexpr int64_t kMostSums = 4;  // sums for each feature
/// This many 4-bit weights are one vector.
constexpr int64_t kMostWeightsInLane = 32;  // elements
/// A longer epilogue leaves the rest to another kernel.
constexpr int64_t kMostEpilogueNodes = 96;  // nodes
/// Every block repeats the norm before a product, which up to this size takes less than a kernel of its own.
constexpr int64_t kMostNormedInput = 16 << 10;  // elements
/// With at most this many, a thread has kManyRegisters.
constexpr int64_t kProductWarps = 16;  // warps for each SM
/// Loads of this much keep memory nearly busy. Twice as much is up to 6% quicker, where there are registers for it.
constexpr int64_t kWeightBytesInFlight = 64 << 10;  // bytes for each SM
/// Memory is this much slower each time that the warps which read different rows double, beyond two.
constexpr int64_t kScatteredPercent = 4;  // percent
/// It is up to this much slower if the SM's warps are in small blocks, or are too few.
constexpr int64_t kSmallBlockPercent = 16;  // percent
/// A kernel on half of each SM streams this much more slowly.
constexpr int64_t kSharingPercent = 20;  // percent
/// Such a kernel stages no more of its input than this, unless it is short.
constexpr int64_t kMostSharedInput = 16 << 10;  // bytes
/// A larger input leaves so little L1 for loads in flight that the stream is slower.
constexpr int64_t kLargeStagedInput = 96 << 10;  // bytes
/// It is slower by this much.
constexpr int64_t kLargeInputPercent = 6;  // percent
/// At the end of a tile, kProductWarps add up their sums in the time of this much of the stream.
constexpr int64_t kTileExchangeBytes = 4 << 10;  // bytes
/// With more, a kernel needs all of an SM's registers.
constexpr int64_t kFewAccumulators = 16;  // registers
/// While a load is on its way, an SM could have had this much. So a step that asks for less takes no less time.
constexpr int64_t kRoundTripBytes = 32 << 10;  // bytes
/// Memory idles for about this long between two kernels, unless they share the SMs and the second loads early.
constexpr int64_t kBoundaryBytes = 48 << 10;  // bytes for each SM
/// A thread has registers for this many operands of the epilogue, beside its weights.
constexpr int64_t kMostPreloads = 12;  // elements
/// A block has registers for this much of the input, beside its first weights.
constexpr int64_t kInputBytesInFlight = 64;  // bytes for each thread
/// The library runs a product whose kernel is expected to take this long, unless it is short anyway.
constexpr int64_t kSlowProductPercent = 150;  // percent of the time to read its weights
/// To read a narrower weight and store it for the library takes this much more.
constexpr int64_t kStoredWeightPercent = 150;  // percent of the same
/// A product is short if it takes no longer than this many.
constexpr int64_t kShortProduct = 6;  // round trips

// ---- Large products. These were fitted to 46 products and epilogues on an H200.

/// Each has two tensor maps and a loop of its own. The gradient of Q, K and V's input has three.
constexpr int64_t kMostMatmulTerms = 4;  // products
/// A longer epilogue would take longer than any product hides.
constexpr int64_t kMostEpilogueValues = 128;  // values for each element
/// A reduction along a row leaves one partial result for this many, which is 1/64 of the product's bytes.
constexpr int64_t kRowPartialColumns = 128;  // columns
/// One down a column leaves one for this many. A warp takes as many at a time, so no warps exchange results.
constexpr int64_t kColumnPartialRows = 32;  // rows
/// A smaller product leaves SMs idle, where the library would take smaller tiles or split the depth.
constexpr int64_t kLeastMatmulElements = 12 << 10;  // results for each SM
/// The tensor cores' clock under steady load, when power is the limit.
constexpr int64_t kLoadedMegahertz = 1350;  // MHz
/// A product's first tile has arrived, and its last is stored, in about this long beside its steps.
constexpr int64_t kMatmulStartNanoseconds = 3000;  // nanoseconds
/// A kernel takes this long beside its bytes.
constexpr int64_t kLaunchNanoseconds = 2000;  // nanoseconds
/// A copy reaches this share of the peak bandwidth.
constexpr int64_t kCopyPercent = 88;  // percent
/// Bytes that move beside a product still cost this share of their time, in power and in waiting for operands.
constexpr int64_t kHiddenBytesPercent = 10;  // percent
/// The same holds for the epilogue's instructions.
constexpr int64_t kHiddenIssuePercent = 55;  // percent
/// Where the epilogue is the limit, the clock is quicker, and the epilogue takes this share of the time below.
constexpr int64_t kLoneEpiloguePercent = 70;  // percent
/// The products beside it then cost this share of theirs.
constexpr int64_t kHiddenProductPercent = 45;  // percent
/// The library's time, as a share of that of our steps alone with full waves.
constexpr int64_t kLibraryPercent = 102;  // percent
/// A kernel that stores this much less than its product only reduces it, as a loss does.
constexpr int64_t kLeastReduction = 8;  // times
/// That saves so much memory that it is generated unless it is expected to take this long.
constexpr int64_t kUnstoredProductPercent = 125;  // percent of the library's time with a separate kernel
/// The blocks of a cluster lose up to this much by waiting for each other, which multicast repays only with many tiles.
constexpr int64_t kClusterPercent = 2;  // percent
/// A product with this many tiles, such as a language model's head, is slowed by the operands that it reads from L2.
/// The slowdown is (bytes read - kFreeOperandPercent) * kOperandCostPercent, which was fitted on an H100.
constexpr int64_t kManyMatmulTiles = 64;  // tiles for each block
/// Reading this much costs nothing.
constexpr int64_t kFreeOperandPercent = 65;  // percent of what tiles of 128 x 128 read
/// The time grows by this share of the excess.
constexpr int64_t kOperandCostPercent = 70;  // percent
/// The side inputs of a shorter product are worth prefetching.
constexpr int64_t kLongMatmul = 32;  // steps
/// Staging a tile's sums takes a clock for each this many.
constexpr int64_t kStagedSumsInClock = 16;  // elements
/// An SM's epilogue moves this much.
constexpr int64_t kEpilogueBytesInClock = 32;  // bytes
/// It waits this long for each batch of loads.
constexpr int64_t kSideLoadClocks = 300;  // clocks
/// Beyond this, unrolled rows overflow the cache of instructions. Side inputs in flight repay twice as many.
constexpr int64_t kMostEpilogueInstructions = 1024;  // instructions

// ---- Attention. These are estimates, which have yet to be fitted.

/// A warp has registers for a key or a value of this width.
constexpr int64_t kWidestHead = 512;  // elements
/// On tensor cores it holds 16 keys and values at once, and has registers for this width.
constexpr int64_t kWidestMmaHead = 256;  // elements
/// Each element of a wider vector of a quantised cache would take an accumulator for each query.
constexpr int64_t kMostKeyVector = 8;  // elements
/// More would take so many instructions for each byte that another block may as well read the keys again from L2.
constexpr int64_t kMostQueries = 8;  // queries for each block
/// These accumulators let two medium blocks share an SM.
constexpr int64_t kFewWeightedSums = 32;  // registers
/// More would spill.
constexpr int64_t kMostWeightedSums = 64;  // registers
/// The same holds for the scores of a tile.
constexpr int64_t kMostScores = 32;  // registers
/// Addresses, masks and converted elements take this many beside those.
constexpr int64_t kAttentionRegisters = 32;  // registers
/// With 512 threads on an SM, loads of this much keep memory busy.
constexpr int64_t kKeyBytesInFlight = 128;  // bytes for each thread
/// Each tile is a trip to memory, and this many take as long as a launch.
constexpr int64_t kFewKeyTiles = 4;  // tiles for each warp
/// A second launch merges the results of this many in a few trips to L2.
constexpr int64_t kMostBlocksPerHead = 64;  // blocks

// ---- Tuning

/// The tuner tries this many of the next best for a product of few rows.
constexpr size_t kTunedProducts = 15;  // candidates
/// A large product takes several times as long to compile.
constexpr size_t kTunedMatmuls = 7;  // candidates
/// A smaller gain may be noise, so the planner's choice stays.
constexpr int64_t kLeastGainPermille = 7;  // thousandths of a program's time
/// Events cannot tell less than this.
constexpr int64_t kLeastGainNanoseconds = 150;  // nanoseconds
/// Another set of kernels for a graph is not tried if it allocates this much more, as by storing a loss's logits.
constexpr int64_t kMostMemoryGrowth = 4;  // times
/// That is, unless it allocates less than this.
constexpr int64_t kLittleMemory = 32 << 20;  // bytes
/// It is tuned in its turn only if it takes less than this untuned.
constexpr int64_t kWorthTuningPercent = 103;  // percent of the untuned time of the best so far
/// A kernel is not tuned if its program could not tell a gain of this much from noise.
constexpr int64_t kMostGainPercent = 25;  // percent of the kernel's time

// ---- Assembling a program

/// Small intermediates share one allocation of up to this size, since each would take the host as long as a launch.
constexpr int64_t kMostPooledBytes = 1 << 20;  // bytes

}  // namespace nvfuser::fitted
