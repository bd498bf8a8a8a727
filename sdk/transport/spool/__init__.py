"""A store in front of Kafka, and the forwarder that empties it.

directory    what forwarding keeps under `spool/` in a store
binding      which cluster a spool belongs to
generations  which local logs hold a topic's records, for each partition count that it has had
refusals     the records that Kafka will never take
position     how far a log has been forwarded, and the stamps of the batches in doubt
source       a log's synced, committed batches
progress     one position, kept up to date with the sender's answers
log          a source with its progress
placing      records that were placed by another count, on their way to the right partitions
topic        one topic's logs, in the order that keeps each key's records in order
forwarder    every topic, as the owner of a Kafka sender
service      the thread that forwards while it holds the directory's lock
backlog      what is left, read from disk by any process
cap, lookup  the size limit, and asking the cluster for its id and its partition counts
transport    the engine's contract
"""
