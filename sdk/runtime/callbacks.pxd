cimport cython

cdef Py_ssize_t _CALLS_PER_REFUND


@cython.final
cdef class CallbackGroup:
    cdef readonly object thread
    cdef readonly long long cost
    cdef readonly int depth
    cdef public bint finished
    cdef public list calls
    cdef object _plain_type
    cdef public Py_ssize_t called, refunded

    cpdef bint has_next(self) except -1
    @cython.locals(place=Py_ssize_t)
    cpdef call_next(self)


@cython.final
cdef class CallbackThread:
    cdef object _lock, _refund, _queue, _ended, _running
    cdef list _marks_off_loop
    cdef bint _started, _waits_for_loop
    cdef public bint is_all_on_loop
    cdef readonly long long pending, total
    cdef public object on_idle, loop

    @cython.locals(called=Py_ssize_t)
    cpdef _run_group(self, CallbackGroup group)
    cdef _refund_called(self, CallbackGroup group)
    cdef _hand_to_loop(self, CallbackGroup group, unfinished)
    cdef _abandon(self, unfinished)


cdef _if_coroutine(result)

# cold in CallbackThread: __init__ mark_off_loop put_unfinished start_unfinished stop abandon
# cold in CallbackThread: _abandon
