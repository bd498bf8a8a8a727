"""A RocketMQ producer's side of the remoting protocol. Each layer uses only those before it.

remoting, entries    bytes to values and back, with `packing` for the inner loops; no I/O
rules, settings      what RocketMQ can carry, and the options as the wire needs them
connection           requests and replies to one server
routes, name_servers topics' queues, and the servers that know them
directory            every topic's route, kept fresh
refusals, sending    batches to requests, replies to receipts or errors
transactions         commits, rollbacks and the brokers' check-backs
transport            the engine's contract
"""

from .receipt import RocketMQReceipt, SendStatus

__all__ = ["RocketMQReceipt", "SendStatus"]
