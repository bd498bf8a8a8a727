cimport cython
from libc.stdint cimport int64_t

cdef int64_t _INTERVAL


@cython.final
cdef class Indexer:
    cdef public object base, next_offset, offset_of_max  # a damaged file may put them past int64
    cdef public int64_t size, indexed_position, first_timestamp, max_timestamp, indexed_timestamp
    cdef public bytearray offset_entries, time_entries

    @cython.locals(taken=Py_ssize_t, position=int64_t, size=int64_t, timestamp=int64_t, first=int64_t)
    cpdef Py_ssize_t add(self, batches, int64_t max_bytes=*, int64_t max_age=*) except -1
    cpdef index_time(self)
