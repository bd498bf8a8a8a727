cimport cython

from ..net.poller cimport Poller
from .partition cimport Sendable
from .connection cimport Connection
from .partition cimport PartitionSender
from .wire cimport PartitionResult, produce_request, read_produce, topic_key
from .wire cimport Reader

cdef double _LONG_SILENCE, _NEVER


@cython.final
cdef class _Topic:
    cdef readonly object route, topic_config
    cdef readonly dict partitions
    cdef public object successor


@cython.final
cdef class KafkaSender:
    cdef readonly long long longest_throttle_ms
    cdef readonly object want, refresh, probe, connection_metrics, wake, close
    cdef readonly Poller poller
    cdef object _settings, _on_route, _before_sending, _brokers, _cluster, _context, _coordinator
    cdef bytes _transactional_id
    cdef int _acks, _timeout_ms
    cdef Py_ssize_t _max_request_size
    cdef dict _topics, _assigned, _connections, _silence_checked_at
    cdef tuple _last_backoff
    cdef double _wakes_at, _asked_to_wake_at, _shortest_timeout

    @cython.locals(state=_Topic, found=PartitionSender)
    cpdef PartitionSender partition(self, topic, number)
    @cython.locals(state=_Topic)
    cdef bint can_add_fast(self, topic, Py_ssize_t number) except -1
    @cython.locals(partition=PartitionSender)
    cpdef add(self, topic, number, batches)
    @cython.locals(now=double, due=double, woken_at=double, connection=Connection)
    cpdef poll(self, timeout, has_events=*)
    @cython.locals(connection=Connection, is_awaiting=bint)
    cdef bint await_replies(self, double seconds) except -1
    @cython.locals(now=double, connection=Connection)
    cdef read_fast(self, bint is_unwatched)
    @cython.locals(now=double, due=double, connection=Connection)
    cdef send_fast(self)
    @cython.locals(topic=_Topic, old=Connection, new=Connection, others=dict)
    cdef _assign(self, PartitionSender partition)
    @cython.locals(due=double, partition=PartitionSender, assigned=list, candidates=list)
    cdef double _send_on(self, Connection connection, double now, bint fast_only) except? -1
    @cython.locals(
        request=_Produce, assigned=dict, room=Py_ssize_t, skipped=list, served=list,
        partition=PartitionSender, batch=Sendable, topic=_Topic,
    )
    cdef list _send_request(self, Connection connection, list candidates, double now, bint fast_only)
    @cython.locals(due=double, partition=PartitionSender)
    cdef double _watch_silence(self, Connection connection, double now) except? -1
    @cython.locals(topic=_Topic)
    cdef _answered(self, PartitionSender partition, Sendable batch, answer, double now)
    cdef _replace_topic(self, name)


@cython.final
cdef class _Produce:
    cdef readonly object api
    cdef readonly bint expects_reply
    cdef KafkaSender _sender
    cdef Connection _connection
    cdef list _batches, _sealed

    cdef Py_ssize_t take(self, PartitionSender partition, Sendable batch, topic_id) except -1
    @cython.locals(
        topics=dict, partition=PartitionSender, number=Py_ssize_t, batches=list, sender=KafkaSender
    )
    cpdef body(self, int version)
    @cython.locals(results=list, number=Py_ssize_t, result=PartitionResult)
    cpdef answered(self, Reader reply, int version, double now)
    @cython.locals(results=list, number=Py_ssize_t, partition=PartitionSender, throttle_ms=int)
    cpdef bint answered_fast(self, Reader reply, int version, double now) except -1
    @cython.locals(partition=PartitionSender, results=list, by_partition=dict)
    cdef tuple _read(self, Reader reply, int version)
    cdef _refusal(self, PartitionSender partition, PartitionResult result)

# cold in KafkaSender: __init__ _retry_at _connection_failed _no_producer_id _cluster_changed
# cold in KafkaSender: _routed _replace_topic
# cold in _Produce: failed _refusal
