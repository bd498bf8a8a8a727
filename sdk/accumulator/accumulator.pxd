cimport cython

from ..delivery cimport Delivery, new_delivery
from ..runtime.completion cimport Completion, ProducerState
from ..runtime.budget cimport Budget, MemoryWaiter
from .batch cimport PreparedRecord, ProducerBatch
from .queue cimport BatchQueue, BatchSizer, Topic, fair_share


@cython.final
cdef class Metrics:
    cdef readonly dict closed
    cdef public long long accepted, batches, records, retried, failed, dropped
    cdef long long _raw_bytes, _bytes, _largest
    cdef dict _size_limits
    cdef double _queue_time, _longest_queue_time, _latency, _longest_latency

    @cython.locals(size=Py_ssize_t)
    cdef count_delivered(self, ProducerBatch batch, double now)


cdef double inf


@cython.final
cdef class Accumulator:
    cdef readonly object limits, random, changed
    cdef readonly double linger
    cdef readonly Py_ssize_t batch_size
    cdef object _codec, _buffers, _compressing
    cdef long long _serial, _serial_at_flush
    cdef Py_ssize_t _first_size
    cdef bint _is_sizing, _marks_batches, _keeps_choices
    cdef readonly Budget budget
    cdef readonly ProducerState state
    cdef readonly Metrics metrics
    cdef readonly dict topics, active
    cdef public long long filled_since_drain
    cdef public double due, oldest
    cdef public bint short_of_memory, has_moved_batches

    cdef Topic find_topic(self, name)
    @cython.locals(batch_queue=BatchQueue, batch=ProducerBatch, delivery=Delivery)
    cpdef Delivery append(self, Topic topic, PreparedRecord record)
    @cython.locals(size=Py_ssize_t, capacity=Py_ssize_t, delivery=Delivery, batch_queue=BatchQueue)
    cpdef Delivery admit(self, Topic topic, PreparedRecord record, double now, MemoryWaiter waiter=*)
    @cython.locals(topic=Topic, queues=Py_ssize_t)
    cpdef Py_ssize_t size_for(self, BatchQueue batch_queue) except -1
    @cython.locals(batch=ProducerBatch)
    cpdef Delivery open_batch(
        self, BatchQueue batch_queue, PreparedRecord record, Py_ssize_t capacity, Py_ssize_t full_at, double now
    )
    @cython.locals(batch=ProducerBatch, topic=Topic, sizer=BatchSizer)
    cpdef close(self, BatchQueue batch_queue, cause)
    @cython.locals(batch_queue=BatchQueue)
    cpdef bint flush(self) except -1
    @cython.locals(batch_queue=BatchQueue, batch=ProducerBatch)
    cpdef list pending(self)
    cpdef note_change(self, BatchQueue batch_queue)
    cpdef note_topic_change(self, Topic topic)
    cpdef note_shortage(self)
    cpdef release(self, ProducerBatch batch)
    @cython.locals(has_room=bint, budget=Budget)
    cdef _compress_ahead(self, ProducerBatch batch)
    @cython.locals(batch=ProducerBatch)
    cdef _collect_compressed(self)
    cdef _keep_compressed(self, ProducerBatch batch)
    @cython.locals(delivery=Delivery)
    cdef Delivery _add(self, ProducerBatch batch, PreparedRecord record)


cdef bint _is_chosen(PreparedRecord record) except -1

# cold in Metrics: __init__ report
# cold in Accumulator: __init__ add_topic pending_records has_batches_in_flight set_route
# cold in Accumulator: note_topic_change _new_sizer
