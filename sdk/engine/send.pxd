cimport cython

from storage_local.records.builder cimport encode_headers

from ..accumulator.batch cimport PreparedRecord, prepare_record
from ..delivery cimport Delivery
from ..runtime.primitives cimport Clock
from .engine cimport Engine

cdef bytes _NO_HEADERS
cdef object Message, _LAST_PARTITION, _LAST_TIMESTAMP


@cython.final
cdef class RecordValidator:
    cdef object _config, _key_serializer, _value_serializer, _selector, _check_message
    cdef readonly object serializers
    cdef Clock _clock
    cdef Py_ssize_t _largest, _unchecked_value_bytes

    @cython.locals(record=PreparedRecord, pairs=list, timestamp=cython.longlong, bare=cython.bint)
    cpdef PreparedRecord prepare(
        self, topic, value, key, headers, partition, timestamp_ms, selector, arg, tag, until
    )
    cdef _serialize(self, topic, value, key, headers)
    cdef tuple _checked(self, done, tag)
    @cython.locals(record=PreparedRecord, headers=bytes)
    cdef PreparedRecord _measured(
        self, str topic, bytes value, bytes key, list pairs, long long timestamp_ms
    )
    cdef _too_large(self, size)


cdef bytes _serialized(data, serializer, name)
cdef bytes _bytes(data, name)
cdef str _text(text, name)
cdef _number(number, name, highest)
cdef list _pairs(headers, tag)
cdef tuple _header(pair)
cdef _message(PreparedRecord record, list pairs, tag)


cdef class BlockingSend:
    cdef RecordValidator _validator
    cdef Engine _engine


cdef class AsyncSend:
    cdef RecordValidator _validator
    cdef readonly Engine _engine
    cdef Clock _real_clock
    cdef bint _started
    cdef readonly double _turn_ends
    cdef public int _careful_sends, _callback_sends
    cdef int _quick_sends

    cpdef bint _journal_has_room(self, PreparedRecord record) except -1
    cpdef bint _turn_is_over(self) except -1


cdef _tag_bytes(tag)
cdef _not_unicode(name, error)

# cold in RecordValidator: __init__ _too_large
# cold in AsyncSend: __init__
# cold: _not_unicode
