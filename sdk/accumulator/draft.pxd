cimport cython

from storage_local.records.builder cimport lone_batch_size


@cython.final
cdef class Draft:
    cdef readonly str topic
    cdef readonly bytes value, key, headers
    cdef readonly long long timestamp_ms
    cdef readonly Py_ssize_t size
    cdef public Py_ssize_t partition
    cdef public object choice, deferral
    cdef public bint alone
    cdef public int mark

    cdef Draft _fill(self, str topic, bytes value, bytes key, bytes headers, long long timestamp_ms)


@cython.locals(draft=Draft)
cpdef Draft new_draft(str topic, bytes value, bytes key, bytes headers, long long timestamp_ms)
