cimport cython


cpdef bytes encode(code, request_id, flags, dict fields, bytes body)
@cython.locals(end=Py_ssize_t)
cpdef decode(bytes frame)
cdef _decode_binary(bytes frame, Py_ssize_t end)
@cython.locals(text=str, header=dict, texts=dict, name=str, value=str)
cdef _decode_json(bytes frame, Py_ssize_t end)
