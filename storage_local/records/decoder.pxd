cpdef list decode_records(
    data, Py_ssize_t count, base_offset, base_timestamp, Py_ssize_t stored_size=*
)
