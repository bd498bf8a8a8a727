"""Non-blocking sockets for any protocol whose frames start with a 4-byte length.

security   turns TLS on or off, by the options
tls        TLS contexts and sessions
address    a server's address, and name resolution
channel    carries frames on one socket
connector  connects to whichever of a name's addresses accepts first
poller     waits for all the sockets
selector   sleeping until a socket is ready
syscalls   the system calls, made without giving up the GIL
"""
