"""A store in front of Kafka, and the forwarder that empties it.

directory    what forwarding keeps under `spool/` in a store
position     how far a partition has been forwarded, and under which producer id
source       a partition's synced batches, as a broker will take them
lane         one partition's batches in flight, and the rules that keep them single
forwarder    every lane, and the deleting of what has been forwarded
service      the thread that forwards while it holds the directory's lock
backlog      what is left, read from disk by any process
cap, census  the size limit, and asking for a new topic's partition count
transport    the engine's contract
"""
