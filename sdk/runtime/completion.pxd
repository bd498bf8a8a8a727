cimport cython

from .budget cimport Budget
from .callbacks cimport CallbackThread
from .primitives cimport Mutex, new_receipt

cdef long long _CALLBACK_COST
cdef bint _IS_FREE_THREADED


@cython.final
cdef class ProducerState:
    cdef readonly Mutex lock
    cdef readonly CallbackThread callbacks
    cdef readonly Budget budget
    cdef public int depth
    cdef readonly dict unseen
    cdef readonly set uncounted
    cdef public bint inherited, has_event_loop
    cdef public object await_answer, failure_handler, watcher
    cdef object _pass_time

    cpdef call_now(self, callback, argument)


@cython.final
cdef class Completion:
    cdef readonly ProducerState state
    cdef readonly str topic
    cdef readonly bint done
    cdef readonly object error
    cdef public object failed
    cdef object _queue, _ack, _shown
    cdef set _seen
    cdef Py_ssize_t _first_index
    cdef long long _call_cost
    cdef int _depth, _lookers
    cdef readonly dict parts
    cdef dict _unseen, _counted_in
    cdef list _wakes, _calls, _forebears

    cpdef succeed(self, queue, ack, Py_ssize_t first_index)
    cpdef fail(self, error, Py_ssize_t record_count)
    cpdef count_unseen(self)
    cpdef receipt(self, Py_ssize_t index, long long timestamp_ms)
    cdef error_of(self, Py_ssize_t index)
    cpdef mark_seen(self, Py_ssize_t index)
    cdef add_wake(self, wake)
    cdef remove_wake(self, wake)
    cdef add_call(self, callback, argument)
    cpdef charge_callbacks(self, long long record_size)
    cdef hand_over(self, Completion heir)
    cdef _announce(self)
    cdef _expect_look(self)
    cdef _note_unseen(self, error, record_count)
    cdef _announce_failures(self)

# cold in ProducerState: __init__
# cold in Completion: fail succeed_in_part fail_in_part error_with_message shown_error end_look
# cold in Completion: remove_call _expect_look _count_after_callbacks _note_unseen
# cold in Completion: _announce_failures
