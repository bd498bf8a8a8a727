cimport cython

from ..net.channel cimport Channel
from .wire cimport Reader, Writer

cdef double _NEVER
cdef Py_ssize_t _HEADER_SIZE


@cython.final
cdef class Connection:
    cdef readonly object address
    cdef readonly long long failures
    cdef readonly bint is_open, is_wanted
    cdef object _settings, _poller, _confirm_cluster, _on_failure, _handshake, _versions
    cdef object _unsent, _awaited, _deferred, _tokens
    cdef Channel _channel
    cdef bytes _client_id
    cdef dict _best_versions
    cdef list _unacknowledged
    cdef bint _ever_answered
    cdef long long _number, _max_in_flight
    cdef double _active_at, _reconnect_at, _throttled_until, _session_ends

    cpdef Py_ssize_t in_flight(self) except -1
    cdef bint is_connecting(self) except -1
    cdef double silent_since(self) except? -1
    cdef bint is_usable(self, double now) except -1
    cpdef bint has_room(self, double now) except -1
    cdef bint knows_version_of(self, api) except -1
    cpdef send(self, request, double now)
    cpdef double flush(self, double now) except? -1
    cpdef read(self, double waited_from, double now)
    @cython.locals(reply=Reader)
    cdef bint read_fast(self, double now, bint is_unwatched) except -1
    cdef bint flush_fast(self, double now) except -1
    @cython.locals(deadline=double)
    cdef double _flush(self, double now) except? -1
    cdef _push(self, double now)
    @cython.locals(since=double)
    cdef double _deadline(self) except? -1
    @cython.locals(size=Py_ssize_t, flexible=bint, header=Writer)
    cdef _write(self, api, version, body)
    cdef _write_unsent(self, double now)
    cdef _take_reply(self, Reader reply, double now)
    cdef _mark_answered(self, double now)
    cdef _time_out(self)
    cdef _open(self, login, double now)
    cdef _write_step(self, step)
    cdef _continue_handshake(self, steps, Reader reply, double now)
    cdef _explain(self, error)

# cold in Connection: __init__ throttle fail close _time_out _open _write_step _continue_handshake
# cold in Connection: _explain
