cimport cython

from .connection cimport Connection
from .wire cimport PartitionResult

cdef double _FRESH_MS


@cython.final
cdef class Sendable:
    cdef readonly object listener, record_ids, encoded
    cdef readonly long long max_timestamp
    cdef public object stamp, answer, refusal
    cdef public long long attempts
    cdef public bint in_doubt, is_part


@cython.final
cdef class PartitionSender:
    cdef readonly object topic, partition, batches
    cdef readonly Py_ssize_t in_flight
    cdef public object leader, acknowledged_end
    cdef public Connection connection
    cdef public double backoff_ends
    cdef public bint is_held
    cdef object _topic_config, _context, _producer, _last_id, _transaction
    cdef Py_ssize_t _window, _next
    cdef bint _is_idempotent, _has_failure, _is_probing
    cdef public long long _sequence
    cdef double _known_until

    @cython.locals(batch=Sendable)
    cpdef Sendable next_batch(self, double now)
    cdef bint has_unsent(self) except -1
    @cython.locals(batch=Sendable)
    cdef bint can_send_fast(self) except -1
    cdef bint can_settle_fast(self, Sendable batch, PartitionResult result) except -1
    cpdef send(self, Sendable batch)
    cpdef answered(self, Sendable batch, answer, double now)
    @cython.locals(head=Sendable)
    cdef drop_settled(self, double now)
    @cython.locals(before=Sendable, wall=double)
    cdef bint _may_follow(self, Sendable batch) except -1
    cdef bint _has_producer(self) except -1
    @cython.locals(batch=Sendable, wall=double, result=PartitionResult)
    cdef _settle_stored(self)
    @cython.locals(time_ms=cython.longlong)
    cdef _append_time(self, Sendable batch, PartitionResult result)
    cdef _fit(self, Sendable batch)
    cdef _replace(self, index, parts)
    @cython.locals(head=Sendable)
    cdef _recover(self, double now)
    @cython.locals(batch=Sendable)
    cdef _recover_in_transaction(self, Sendable head, failure, double now)
    @cython.locals(batch=Sendable)
    cdef _rewind(self)
    @cython.locals(batch=Sendable)
    cdef _start_epoch(self, bint new_id=*)
    @cython.locals(head=Sendable)
    cdef _fail_head(self, failure, double now)
    cdef _forget(self, Sendable batch)
    cdef _isolate(self, Sendable batch, failure, double now)
    cdef _probe_answered(self, Sendable batch, double now)
    @cython.locals(batch=Sendable)
    cdef _continue_probing(self)
    @cython.locals(batch=Sendable)
    cdef _prove(self, earlier, PartitionResult later)


cdef bint _is_fresh(Sendable batch, double wall) except -1

# cold in Sendable: part
# cold in PartitionSender: __init__ __str__ cannot_send _fit _replace _recover
# cold in PartitionSender: _recover_in_transaction _rewind _start_epoch _fail_head _forget _isolate
# cold in PartitionSender: _probe_answered _continue_probing _prove
