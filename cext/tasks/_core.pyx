"""The task record, the ready queue, and the common case of a task's three steps."""

include "record.pxi"
include "queue.pxi"
include "eviction.pxi"
include "successes.pxi"
include "lock.pxi"
include "fast_path.pxi"
