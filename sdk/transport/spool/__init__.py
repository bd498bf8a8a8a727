"""A store in front of Kafka or RocketMQ, and the forwarder that empties it.

Each module uses only those below it.

transport          the spool as a producer's target, with its size limit
upstreams          from a target's scheme to to_kafka or to_rocketmq
to_kafka           Kafka behind a spool; its sender is the one that a direct producer has
to_rocketmq        RocketMQ behind a spool
rocketmq_sender    sends each queue's records to RocketMQ, in order and at least once
rocketmq_messages  makes messages of stored records: ids, delays and checks
lookup             asks the cluster for partition counts
unforwarded        one producer's records until they are forwarded, so that it sees a loss
service            the forwarder, and the thread that runs it while it holds the lock
topic              forwards one topic's logs in key order, and repartitions records if it must
log                reads one local log, and keeps its position up to date with the answers
binding            which cluster a spool belongs to
upstream           what the spool needs from either kind of cluster
backlog            what is left to forward, read from disk by any process
refusals           the records that the cluster will never take
directory          the files under `spool/` in a store: positions and partition counts
fence              keeps a process out of a spool that was deleted, moved or replaced
"""
