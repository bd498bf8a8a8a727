cimport cython

from storage_local.records.builder cimport BatchBuilder, lone_batch_size, view_of

from ..delivery cimport Delivery, new_delivery
from ..runtime.completion cimport Completion
from ..runtime.primitives cimport Mutex


@cython.final
cdef class PreparedRecord:
    cdef readonly str topic
    cdef readonly bytes value, key, headers
    cdef readonly long long timestamp_ms
    cdef readonly Py_ssize_t size
    cdef public Py_ssize_t partition
    cdef public object choice, deferral, original
    cdef public bint alone
    cdef public int mark
    cdef public long long transaction

    cdef PreparedRecord _fill(self, str topic, bytes value, bytes key, bytes headers, long long timestamp_ms)


@cython.locals(record=PreparedRecord)
cpdef PreparedRecord prepare_record(str topic, bytes value, bytes key, bytes headers, long long timestamp_ms)


@cython.final
cdef class HeapSlot:
    cdef readonly BatchBuilder builder
    cdef readonly int mark


@cython.final
cdef class HeapBuffers:
    cdef Py_ssize_t _kept_size, _missed_size, _most_kept_bytes
    cdef list _kept

    cpdef HeapSlot reserve(self, Py_ssize_t capacity, topic, partition, timestamp_ms, int mark=*)
    cpdef release(self, HeapSlot slot)


cdef bytes _NO_HEADERS
cdef Py_ssize_t _MOST_FRAMING
cdef bint _IS_FREE_THREADED


@cython.final
cdef class ProducerBatch:
    cdef public object batch_queue, queue, failed_on, transport_data, compression, decoded
    cdef object _earlier_named, _replacement
    cdef Py_ssize_t _named_start, _named_end, _named_partition
    cdef readonly dict originals
    cdef readonly object slot, codec
    cdef readonly BatchBuilder builder
    cdef readonly Completion completion
    cdef readonly str topic
    cdef Py_ssize_t _capacity
    cdef readonly object compressed
    cdef public long long cost, serial, attempts
    cdef public Py_ssize_t full_at
    cdef readonly Py_ssize_t generation, log
    cdef public int mark
    cdef readonly list choices
    cdef public double created, ready_at, shipped_at
    cdef public bint pinned, on_the_wire, in_doubt

    @cython.locals(index=Py_ssize_t)
    cpdef Delivery append(self, PreparedRecord record)
    @cython.locals(builder=BatchBuilder, most=Py_ssize_t, index=Py_ssize_t)
    cdef Delivery append_with_room_to_spare(self, long long timestamp_ms, bytes key, bytes value)
    cdef keep_choice(self, PreparedRecord record)
    cdef _note_named(self, Py_ssize_t index, Py_ssize_t partition)
    cpdef charge_callbacks(self)
    cdef _records(self)
    cpdef bint is_quick_to_seal(self) except -1
    cdef native_compression(self)
    cdef bint compresses_in_place(self) except -1
    @cython.locals(has_locked=bint)
    cpdef compress(self)
    @cython.locals(lock=Mutex)
    cdef bint _lock_if_free_threaded(self) except -1
    cdef _unlock(self, bint has_locked)
    cpdef seal(self, producer_id=*, epoch=*, sequence=*)

# cold in HeapBuffers: __init__
# cold in ProducerBatch: named_runs copy_records
