cimport cython

from storage_local.records.record cimport Record

cdef list _HEX


@cython.locals(
    record=Record, number=cython.longlong, timestamp_ms=cython.longlong, stem=bytes,
    timestamp=bytes, properties=bytes,
)
cpdef list encode_properties(list records, bytes id_format, long long first_id, long long born_ms)
