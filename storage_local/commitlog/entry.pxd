cimport cython


@cython.locals(fields=bytes)
cpdef bytes entry_header(int kind, position, bytes name, topic_id, partition, number, body)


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
