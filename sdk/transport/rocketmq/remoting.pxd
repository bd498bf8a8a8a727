cimport cython

from .packing cimport pack_field, pack_frame, scan_send_response, unpack_fields

cdef Py_ssize_t _WINDOW, _BURST
cdef double _IDLE_TIMEOUT


@cython.final
@cython.no_gc
cdef class Command:
    cdef readonly object code, id, flags
    cdef readonly str remark
    cdef readonly dict fields
    cdef readonly bytes body


@cython.final
cdef class Signer:
    cdef bytes _secret, _identity
    cdef object _digest

    @cython.locals(named=dict)
    cpdef bytes sign(self, bytes fields, bytes body)


cpdef bytes pack_fields(dict fields)
@cython.locals(end=Py_ssize_t, found=tuple)
cpdef Command decode(frame)
cdef Command _decode_binary(bytes frame, Py_ssize_t end)
@cython.locals(text=str, header=dict, texts=dict, name=str, value=str)
cdef Command _decode_json(bytes frame, Py_ssize_t end)


cdef class Call:
    cdef public bint one_way
    cdef public Py_ssize_t weight
    cdef double sent_at
    cdef tuple _request

    cpdef tuple request(self)
    cpdef on_response(self, Command response)


@cython.final
cdef class Connection:
    cdef readonly object address
    cdef object _poller, _on_request, _channel, _waiting, _give_up_at, _start_tls, _cipher
    cdef bint _has_answered
    cdef readonly bint is_counted
    cdef readonly long long opened
    cdef Signer _signer
    cdef dict _in_flight
    cdef list _one_way
    cdef double _timeout, _last_active, _reconnect_at
    cdef Py_ssize_t _load
    cdef long long _last_id

    cpdef enqueue(self, Call call)
    cpdef bint is_open(self) except -1
    cpdef double deadline(self) except? -1
    cpdef send(self, double now)
    cpdef receive(self, double now)
    cdef bint _can_write(self, channel) except -1
    cdef bint _has_room(self, Py_ssize_t window) except -1
    @cython.locals(call=Call)
    cdef double _timeout_at(self, channel) except? -1
    @cython.locals(late=cython.double)
    cdef _check_timeout(self, channel, double now)
    @cython.locals(call=Call, frames=list)
    cdef _write_requests(self, channel, double now)
    @cython.locals(call=Call)
    cdef _flush(self, channel)
    @cython.locals(call=Call, command=Command)
    cdef _dispatch(self, frame)
    cdef _connect(self, double now)
    cdef _timed_out(self, channel)
    cdef _fail(self, error, double now)


@cython.locals(connection=Connection)
cpdef send_all(list connections, double now)
@cython.locals(connection=Connection, now=cython.double)
cpdef receive_all(list connections, poller, double deadline)

# cold in Command: explain
# cold in Signer: __init__
# cold in Connection: __init__ _connect close _timed_out _fail
