"""A Kafka producer's side of the wire. Each layer uses only those before it.

wire, protocol    bytes to values and back; no I/O
connection        requests and replies to one broker, after `handshake`, `tls` and `sasl`
brokers           the connections to one cluster, and the one place that waits
errand, cluster   routes and producer ids, which any broker can tell
batches           a batch as the sender holds it, and new batches from old ones
partition         one partition's sequences, retries and splitting
sender            batches to Produce requests, for either owner: a producer or a spool
transport         the sender as a producer's target
"""
