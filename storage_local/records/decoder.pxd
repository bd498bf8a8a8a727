cimport cython
from libc.stdint cimport int64_t

from .parsing cimport parse_records
from .record cimport Record

cdef int64_t CODEC_MASK, CONTROL, HEADER_SIZE, LOG_APPEND_TIME
cdef int64_t _SMALLEST_RECORD, _MAX_HEADERS, _MAX_HEADERS_PER_STORED_BYTE


@cython.locals(attributes=int64_t, base_offset=int64_t, start=int64_t, last=Record, records=list)
cdef list _decode_body(header, batch, from_offset, bint control)


@cython.locals(size=int64_t, max_headers=int64_t)
cpdef list decode_records(
    data, Py_ssize_t count, int64_t base_offset, int64_t base_timestamp, Py_ssize_t stored_size=*,
    Py_ssize_t start=*,
)
