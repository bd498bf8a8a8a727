cimport cython

cdef Py_ssize_t _WINDOW


cdef class Call:
    cdef public bint one_way
    cdef public Py_ssize_t weight

    cpdef request(self)
    cpdef answered(self, reply)


@cython.final
cdef class Connection:
    cdef readonly object address
    cdef object _poller, _signer, _on_request, _channel, _waiting, _give_up_at
    cdef dict _unanswered
    cdef list _unflushed
    cdef double _timeout, _last_active, _reconnect_at
    cdef Py_ssize_t _load
    cdef long long _last_id

    cpdef ask(self, Call call)
    cdef bint _can_release(self, channel) except -1
    cdef double _timeout_at(self, channel) except? -1
    @cython.locals(late=cython.double)
    cdef _check_timeout(self, channel, double now)
    @cython.locals(call=Call, frames=list)
    cdef _release(self, channel, now)
    @cython.locals(call=Call)
    cdef _dispatch(self, bytes frame)
