cpdef unsigned int murmur2(bytes key) except? 0
cpdef Py_ssize_t partition_for_key(bytes key, unsigned int count) except -1
