"""The vocabulary that readers translate every producer's events into."""

from enum import IntEnum


class Labelled(IntEnum):
    @property
    def label(self) -> str | None:
        """The spelling in tables."""
        return None if self.name == "NONE" else self.name.lower().replace("_", "-")


class Kind(Labelled):
    """Host kinds are listed from the outside in, which settles the nesting of slices with equal times."""

    PYTHON = 0
    STEP = 1
    PHASE = 2
    ANNOTATION = 3
    OTHER = 4
    OP = 5
    RUNTIME = 6
    SYNC = 7
    KERNEL = 8
    COPY = 9
    MEMSET = 10


FIRST_WORK_KIND = Kind.KERNEL  # this and every later kind is device work


class Role(Labelled):
    """What a host event is for, where its producer's naming tells."""

    NONE = 0
    LAUNCH = 1
    GRAPH_LAUNCH = 2
    COPY_CALL = 3
    WAIT = 4
    ALLOCATION = 5
    CAPTURE_BEGIN = 6  # launches from here to the next CAPTURE_END are recorded into a graph, not run
    CAPTURE_END = 7
    DATA_LOADING = 8
    FORWARD = 9
    BACKWARD = 10
    OPTIMIZER = 11
    COMMUNICATION = 12
    ITERATION = 13  # one turn of a serving loop
    SETUP = 14  # makes or moves a tensor, and computes nothing
    COMPILATION = 15
    GARBAGE_COLLECTION = 16
    PROFILER = 17
    MODULE = 18  # the call of a layer, named for it
    GRAPH_CUT = 19  # ends a lazily built graph, and runs it
    CPU_FALLBACK = 20  # an operator that the device lacks, run on the host
    STAGE = 21  # a part of an operator, such as inferring its shapes
    GRADIENT_RESET = 22
    STREAM_WAIT = 23  # tells a stream to wait, and does not wait itself
    RELAY = 24  # a runtime's own thread passes a launch on to the device; the two share a "ticket" argument
    PROGRAM = 25  # runs a whole compiled program, which may hold every phase of a step
    CHECKPOINT = 26  # saves the model or the training state; not activation checkpointing
    EVALUATION = 27  # runs the model on held-out data
    SAMPLE = 28  # a sampled Python frame, on a track of its own; see `derive/samples.py`
    WORKER_SAMPLE = 29  # the same, of a loader's worker process
    REQUEST = 30  # a call of generate() around its iterations, or of a served model
    IDLE = 31  # a server waits for requests


# Host time that says what it is for. Where these overlap, the first gets the time.
PAUSES = (Role.GARBAGE_COLLECTION, Role.COMPILATION, Role.CPU_FALLBACK, Role.DATA_LOADING)


class Family(Labelled):
    """What a kernel does."""

    NONE = 0
    OTHER = 1
    COMMUNICATION = 2
    ATTENTION = 3
    CONVOLUTION = 4
    MATMUL = 5
    NORMALISATION = 6
    SOFTMAX = 7
    OPTIMIZER = 8
    EMBEDDING = 9
    POOLING = 10
    LOSS = 11
    SORT = 12
    INDEXING = 13
    LAYOUT = 14
    QUANTISATION = 15
    RANDOM = 16
    FFT = 17
    REDUCTION = 18
    ELEMENTWISE = 19


MATRIX_FAMILIES = (int(Family.MATMUL), int(Family.CONVOLUTION), int(Family.ATTENTION))


class Block(Labelled):
    """The part of a layered model that work belongs to. A block includes its projections."""

    OTHER = 0
    ATTENTION = 1
    LINEAR_ATTENTION = 2  # and state-space mixers
    MLP = 3
    MOE = 4
    NORM = 5
    SAMPLING = 6
    COMMUNICATION = 7


class Operation(Labelled):
    """What a collective does."""

    NONE = 0
    ALL_REDUCE = 1
    ALL_GATHER = 2
    REDUCE_SCATTER = 3
    ALL_TO_ALL = 4
    BARRIER = 5  # up to here, no rank can finish before every rank has begun
    BROADCAST = 6
    REDUCE = 7
    GATHER = 8
    SCATTER = 9
    SEND = 10
    RECEIVE = 11
    SEND_RECEIVE = 12  # a batch of either, with any peers


class Phase(Labelled):
    DATA_LOADING = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    OTHER = 4
    EVALUATION = 5
    CHECKPOINT = 6


class Edge(Labelled):
    """Why a step at the edge of a recording is not the steady state."""

    NONE = 0
    WARM_UP = 1  # far slower than all later steps
    START_UP = 2  # slower through something that only a first step does
    EMPTY_TAIL = 3
    SHUTDOWN = 4  # the program ended in it
