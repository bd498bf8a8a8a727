from libc.stdint cimport int64_t


cpdef list parse_records(
    data, Py_ssize_t count, int64_t base_offset, int64_t base_timestamp, int64_t max_headers,
    size_t start=*, size_t end=*,
)
