cimport cython

from .poller cimport Poller, Readiness

cdef Py_ssize_t _PREFIX


@cython.final
cdef class Channel:
    cdef public long long largest_frame
    cdef readonly bint connected
    cdef Poller _poller
    cdef Readiness _ready
    cdef object _cipher, _connector, _socket, _outgoing
    cdef list _plain
    cdef bytes _incoming
    cdef list _later
    cdef Py_ssize_t _start, _later_size
    cdef bint _answered, _is_blocked

    cpdef write(self, pieces)
    cpdef bint flush(self) except -1
    cdef assume_ready(self)
    cpdef bytes next_frame(self)
    @cython.locals(start=Py_ssize_t, size=cython.longlong, buffered=Py_ssize_t)
    cdef bytes _buffered_frame(self)
    cdef _receive(self)
    cdef _keep(self, bytes data)
    cdef _join(self)
    cdef _connect(self)
    cdef _encrypt(self, cipher)
    cdef _describe_hang_up(self)
    cdef _describe_oversize(self, size)


cdef _dropped(error)

# cold in Channel: __init__ close _connect _describe_hang_up _describe_oversize
# cold: _dropped
