cimport cython

from storage_local.journal.writer cimport Journal

from ..accumulator.accumulator cimport Accumulator, Metrics
from ..accumulator.batch cimport PreparedRecord, ProducerBatch
from ..accumulator.dispatcher cimport Dispatcher
from ..accumulator.events cimport Delivered
from ..accumulator.queue cimport Topic
from ..delivery cimport Delivery
from ..runtime.completion cimport ProducerState
from ..runtime.budget cimport Budget, MemoryWaiter
from ..runtime.callbacks cimport CallbackThread
from ..runtime.primitives cimport Clock, Mutex, pause_collector, resume_collector
from ..transport.loan cimport Loan


@cython.final
cdef class Engine:
    cdef readonly object transport, config, stopped, sender_calls, refused_topics, transaction
    cdef readonly dict partitions_fresh_until
    cdef readonly Journal journal
    cdef readonly Clock clock
    cdef readonly Mutex lock
    cdef readonly ProducerState state
    cdef readonly Metrics counts
    cdef readonly Py_ssize_t batch_size
    cdef readonly list idle_waiters
    cdef readonly double sender_due
    cdef readonly long long transaction_number
    cdef public object failure, after_send, on_closed
    cdef public bint accepting, was_open_at_fork, is_awaited, is_unattended
    cdef Budget _budget
    cdef CallbackThread _callbacks
    cdef Accumulator _accumulator
    cdef Dispatcher _dispatcher
    cdef Topic _latest_topic
    cdef object _awaiting_route, _routes, _expiry, _wake_transport
    cdef list _unasked_topics
    cdef double _timeout, _most_ahead
    cdef long long _tick_ms
    cdef Py_ssize_t _closers, _unchecked_value_bytes
    cdef bint _sealed, _winding_down, _has_shortcut, _checks_messages
    cdef bint _refuses_sends, _admits_callbacks

    @cython.locals(topic=Topic, batch=ProducerBatch, timestamp_ms=cython.longlong, lock=Mutex)
    cdef Delivery try_shortcut(self, name, value, key)
    @cython.locals(topic=Topic)
    cpdef Delivery try_offer(self, PreparedRecord record)
    @cython.locals(delivery=Delivery, depth=int, due=double, lock=Mutex)
    cpdef Delivery offer(self, Topic topic, PreparedRecord record, MemoryWaiter waiter)
    @cython.locals(accumulator=Accumulator)
    cdef wait_for_disk(self)
    cpdef bint admits_caller(self) except -1
    cdef Delivery _add(self, Topic topic, PreparedRecord record, MemoryWaiter waiter)
    cdef int _closing_depth(self) except -1

    cpdef wake_sender(self)
    cdef double batches_due(self) except? -1
    @cython.locals(accumulator=Accumulator)
    cpdef double next_deadline(self) except? -1
    @cython.locals(now=double, due=double)
    cdef tuple take_work(self, events)
    cdef bint lends_turns(self) except -1
    @cython.locals(accumulator=Accumulator, was_collecting=bint, now=double, due=double)
    cdef bint deliver_and_ship(self, Loan loan, bint has_waited) except -1
    cdef _apply(self, events, double now)
    cdef _routes_to_ask(self, double now)

    cdef bint _wind_down(self) except -1
    cdef _seal(self)
    cdef _wake_blocked_sends(self)

# cold in Engine: __init__ ask_for_route doubt_route stop_waiting begin_transaction
# cold in Engine: refuse_sends discard_pending run_on_sender set_route fail_route expire_overdue
# cold in Engine: sender_ended count_uncommitted begin_close wind_down end_close close_unattended
# cold in Engine: abort abandon metrics pending_records _closing_depth _wind_down _seal
# cold in Engine: _wake_blocked_sends
