cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from ...records.decoder cimport StoredBatch, batch_at
from .packing cimport has_header, pack_header, pack_unit, read_unit


@cython.locals(covered=Py_ssize_t)
cpdef bytes entry_header(
    int kind, int64_t position, bytes name, uint64_t topic_id, int32_t partition, int64_t number, body
)

@cython.locals(at=Py_ssize_t, crc=int64_t)
cdef int64_t crc_in(bytes header) except -1


@cython.final
cdef class Entry:
    cdef readonly object crc, position, topic_id, partition, number, topic, body, batch
    cdef readonly int kind
    cdef readonly Py_ssize_t size
    cdef public object path, base
    cdef Py_ssize_t _name_size

    @cython.locals(body_at=Py_ssize_t, covered=Py_ssize_t)
    cpdef check_header(self, data)
    cpdef check(self, data)


@cython.final
cdef class Queue:
    cdef readonly object topic, topic_id, partition
    cdef public object count, offset, newest, size
    cdef public list pending

    cpdef add(self, position, entry_size, size, end, timestamp)


@cython.locals(start=int64_t, end=int64_t, position=int64_t, size=int64_t, index=Py_ssize_t)
cpdef Py_ssize_t count_adjacent(list units, Py_ssize_t first, int64_t budget, int64_t limit) except -1

@cython.locals(
    batches=list, name=bytes, position=int64_t, size=int64_t, offset=int64_t, at=Py_ssize_t,
    head_size=Py_ssize_t, covered=Py_ssize_t, kind=int, topic_id=uint64_t, partition=int32_t,
    batch=StoredBatch,
)
cpdef list batches_of_units(bytes data, int64_t start, list units, Queue queue, path, int64_t base)


@cython.final
cdef class QueueTable:
    cdef readonly dict topics

    @cython.locals(found=tuple, queues=dict)
    cpdef Queue open(self, name, topic_id, partition)

    @cython.locals(queue=Queue)
    cpdef bint apply(self, Entry entry) except -1


@cython.locals(
    unit_seed=int64_t, number=int64_t, offset=int64_t, end=int64_t, next_number=int64_t, slot=int64_t,
    last_slot=int64_t, next_slot=int64_t, per_slot=int64_t, runs=list, packed=list, slots=list,
)
cpdef list pack_units(units, int64_t seed)

cpdef unpack_unit(bytes data, Py_ssize_t index, int64_t number, int64_t seed)

@cython.locals(units=list, at=Py_ssize_t, step=Py_ssize_t)
cpdef list unpack_units(bytes data, int64_t first, int64_t seed)


cdef class LogState:
    cdef readonly QueueTable queue_table
    cdef public object end, indexed_to, last
    cdef public Py_ssize_t unindexed
    cdef public bint sealed

    cpdef bint apply(self, Entry entry) except -1


@cython.final
cdef class AppendPlanner:
    cdef readonly int64_t base
    cdef readonly bint has_batches
    cdef LogState _tail
    cdef object _topic, _topic_id
    cdef list _parts, _buffers
    cdef bytes _name
    cdef int64_t _first_position, _first_timestamp, _segment_bytes, _segment_ms

    cpdef note_first_batch(self, int64_t position, int64_t timestamp)

    @cython.locals(queue_table=QueueTable, queue=Queue, offsets=list)
    cpdef list add_batches(self, entries)

    cpdef list take(self)
    cdef _begin(self)
    cdef _open_part(self)

    @cython.locals(
        position=int64_t, head_size=int64_t, size=int64_t, last_offset=int64_t, timestamp=int64_t,
        index=Py_ssize_t, summaries=list, tail=LogState, header=bytes,
    )
    cdef _add_to_queue(self, Queue queue, batches)

    @cython.locals(first=int64_t)
    cdef bint _is_full(self, int64_t end, int64_t timestamp) except -1

# cold in EntryFraming: length_proof
# cold in Queue: skip_to
# cold in QueueTable: adopt encode decode
# cold in AppendPlanner: __init__ add_control_entry add_file
# cold: control_entry
