cimport cython

from storage_local.records.builder cimport encode_headers

from ..accumulator.draft cimport Draft, new_draft
from ..runtime.clock cimport Clock

cdef bytes _NO_HEADERS
cdef object _LAST_PARTITION, _LAST_TIMESTAMP


@cython.final
cdef class Drafter:
    cdef object _config, _key_serializer, _value_serializer, _selector, _check_message
    cdef Clock _clock
    cdef Py_ssize_t _largest, _unchecked_value_bytes

    @cython.locals(draft=Draft, pairs=list, timestamp=cython.longlong, bare=cython.bint)
    cpdef Draft draft(
        self, topic, value, key, headers, partition, timestamp_ms, selector, arg, tag, until
    )
    @cython.locals(draft=Draft, headers=bytes)
    cdef Draft _measured(self, str topic, bytes value, bytes key, list pairs, long long timestamp_ms)


cdef bytes _serialized(data, serializer, name)
cdef bytes _bytes(data, name)
cdef str _text(text, name)
cdef _number(number, name, highest)
cdef list _pairs(headers, tag)
cdef tuple _header(pair)
cdef _message(Draft draft, list pairs, tag)
