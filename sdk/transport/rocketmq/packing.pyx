"""The compiled twin of packing.py. Each packer measures, then writes, and holds the GIL between."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy, memset

cdef enum:
    MEMBER_OVERHEAD = 22


def pack_fields(dict fields not None):
    cdef bytes name, value
    cdef Py_ssize_t size = 0
    for name, value in fields.items():
        size += 2 + len(name) + 4 + len(value)
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, size)
    cdef char* at = PyBytes_AS_STRING(packed)
    for name, value in fields.items():
        at = put_sized(put_sized(at, name, 2), value, 4)
    return packed


def unpack_fields(bytes data not None):
    cdef dict fields = {}
    cdef Py_ssize_t at = 0, name_end, value_end
    while at < len(data):
        name_end = end_of_sized(data, at, 2)
        value_end = end_of_sized(data, name_end, 4)
        fields[data[at + 2 : name_end]] = data[name_end + 4 : value_end]
        at = value_end
    return fields


def pack_batch(list bodies not None, list properties not None):
    cdef bytes body, own
    cdef Py_ssize_t index, size = 0
    if len(bodies) != len(properties):
        raise ValueError("every body needs its properties")
    for index in range(len(bodies)):
        body, own = bodies[index], properties[index]
        size += MEMBER_OVERHEAD + len(body) + len(own)
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, size)
    cdef char* at = PyBytes_AS_STRING(packed)
    for index in range(len(bodies)):
        body, own = bodies[index], properties[index]
        at = put_number(at, MEMBER_OVERHEAD + len(body) + len(own), 4)
        memset(at, 0, 12)
        at = put_sized(put_sized(at + 12, body, 4), own, 2)
    return packed


cdef inline char* put_number(char* at, Py_ssize_t number, int width) except NULL:
    cdef int place
    for place in range(width - 1, -1, -1):
        at[place] = <char>(number & 0xFF)
        number >>= 8
    if number:
        raise OverflowError("int too big to convert")
    return at + width


cdef inline char* put_sized(char* at, bytes data, int width) except NULL:
    at = put_number(at, len(data), width)
    memcpy(at, PyBytes_AS_STRING(data), len(data))
    return at + len(data)


cdef inline Py_ssize_t end_of_sized(bytes data, Py_ssize_t at, int width) except -1:
    cdef const unsigned char* start = <const unsigned char*>PyBytes_AS_STRING(data) + at
    cdef long long size = 0, room = len(data) - at - width
    cdef int place
    if room >= 0:
        for place in range(width):
            size = size << 8 | start[place]
    if size > room:
        raise ValueError("a header's fields do not fit it")
    return at + width + size
