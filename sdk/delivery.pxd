cimport cython

from .runtime.completion cimport Completion, ProducerState

cdef double inf


@cython.final
cdef class Delivery:
    cdef Completion _completion
    cdef long long _timestamp_ms
    cdef int _index
    cdef object _watch

    cdef Delivery _bind(self, Completion completion, int index, long long timestamp_ms)
    @cython.locals(state=ProducerState, deadline=double)
    cdef _await_outcome(self, timeout)
    cdef _mark_seen(self)
    cdef _own_watch(self)
    cdef _refuse_inherited(self)


cdef bint _is_from_asyncio_wait(fn) except -1


@cython.locals(delivery=Delivery)
cpdef Delivery new_delivery(Completion completion, int index, long long timestamp_ms)
cpdef move_delivery(Delivery delivery, Delivery placed)
@cython.locals(completion=Completion)
cpdef peek(Delivery delivery)

# cold in Delivery: __init__ remove_done_callback __repr__ _mark_seen _refuse_inherited
