cimport cython

from ..completion cimport Completion


@cython.final
cdef class BatchSizer:
    cdef readonly Py_ssize_t size
    cdef Py_ssize_t _first, _largest
    cdef Completion _last_full

    cpdef filled(self, Completion completion)
    cpdef left_early(self, Py_ssize_t used)


@cython.locals(size=cython.longlong)
cpdef long long fair_share(long long memory, long long queues) except -1
