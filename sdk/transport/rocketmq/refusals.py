"""What a broker's refusal of a send means: whether to try again, and whether it stored anything.

A broker gives one code, SYSTEM_ERROR, to many causes, and only its remark tells them apart.
"""

from enum import Enum, auto

from .remoting import Code, Command


class Refusal(Enum):
    #: Nothing was stored, and a later attempt may succeed.
    TEMPORARY = auto()
    #: An error that may have struck before or after the broker stored the request.
    UNCERTAIN = auto()
    #: Nothing was stored, and no message would be.
    PERMANENT = auto()
    #: Nothing was stored, because of at least one of the request's messages.
    ILLEGAL_MESSAGE = auto()
    #: Nothing was stored, because the request is over the broker's `maxMessageSize`.
    TOO_LARGE = auto()
    #: Nothing was stored, because the topic has lost queues since its route was read.
    NO_SUCH_QUEUE = auto()


_BY_CODE: dict[int, Refusal] = {
    Code.SYSTEM_ERROR: Refusal.UNCERTAIN,
    Code.SYSTEM_BUSY: Refusal.TEMPORARY,
    Code.MESSAGE_ILLEGAL: Refusal.ILLEGAL_MESSAGE,
    Code.SERVICE_NOT_AVAILABLE: Refusal.TEMPORARY,
    Code.TOPIC_NOT_EXIST: Refusal.TEMPORARY,
    Code.NO_BUYER_ID: Refusal.TEMPORARY,
    Code.NOT_IN_CURRENT_UNIT: Refusal.TEMPORARY,
    Code.GO_AWAY: Refusal.TEMPORARY,
}
_BY_REMARK = {
    "message body size exceeded": Refusal.TOO_LARGE,
    "message size exceeded": Refusal.TOO_LARGE,
    "accurate timer message is not enabled": Refusal.PERMANENT,
    "LMQ_CONSUME_QUEUE_NUM_EXCEEDED": Refusal.PERMANENT,
    "AclException": Refusal.PERMANENT,
    # A broker made read-only for maintenance shares its code with a wrong secret.
    "sending message is forbidden": Refusal.TEMPORARY,
    "request queueId[": Refusal.NO_SUCH_QUEUE,
    "timer message is under flow control": Refusal.TEMPORARY,
    "in-sync replicas not enough": Refusal.TEMPORARY,
    "create mapped file failed": Refusal.TEMPORARY,
    "broker unable to service": Refusal.TEMPORARY,
    "broker busy": Refusal.TEMPORARY,
}


def classify(reply: Command) -> Refusal:
    for words, refusal in _BY_REMARK.items():
        if words in reply.remark:
            return refusal
    return _BY_CODE.get(reply.code, Refusal.PERMANENT)
