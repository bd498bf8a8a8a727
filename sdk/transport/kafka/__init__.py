"""A Kafka producer's side of the wire. Each layer uses only those before it.

wire, protocol    bytes to values and back; no I/O
connection        requests and replies to one broker, after `handshake`, `tls` and `sasl`
brokers           every broker's connection, and the one place that waits
errand, cluster   leaders and producer ids, which any broker can tell
lane, client      batches to Produce requests; they neither number nor retry them
sequence          the numbers that let a broker drop a repeated batch
batch_lanes       those numbers and the answers, for the engine's batches
transport         the engine's contract
"""
