"""Settings of Kafka's other clients that are not options of ours, and what to make of each.

Names here have `_` for `.`.
"""

import re
from collections.abc import Callable

from ..routing import Crc32, RoundRobin, Sticky

_SERIALIZERS = ("key_serializer", "value_serializer")
_JAVA_CLASS = re.compile(r"\w+(\.\w+)+")
_TEXT_OR_BYTES = re.compile(
    r"org\.apache\.kafka\.common\.serialization\.(String|Bytes|ByteArray|ByteBuffer)Serializer"
)
_JAVA_PRODUCER = "org.apache.kafka.clients.producer"

# Settings that ask for what Forebay does anyway.
_ALREADY_SO = {
    ("client_dns_lookup", "use_all_dns_ips"),
    ("config_providers", ""),
    ("enable_metrics_push", "false"),
    ("interceptor_classes", ""),
    ("metric_reporters", ""),
    ("partitioner", "murmur2_random"),
    ("partitioner_class", ""),
    ("partitioner_class", f"{_JAVA_PRODUCER}.internals.DefaultPartitioner"),
    ("partitioner_ignore_keys", "false"),
}

_SELECTORS: dict[tuple[str, str], Callable[[], object]] = {
    ("partitioner", "consistent_random"): Crc32,
    ("partitioner_class", f"{_JAVA_PRODUCER}.RoundRobinPartitioner"): RoundRobin,
    ("partitioner_class", f"{_JAVA_PRODUCER}.UniformStickyPartitioner"): Sticky,
    ("partitioner_ignore_keys", "true"): Sticky,
}

# Their name, and ours for the same thing.
_RENAMED = {
    "compression_codec": "compression_type",
    "max_batch_size": "batch_size",
    "max_in_flight": "max_in_flight_requests_per_connection",
    "message_max_bytes": "max_request_size",
    "message_send_max_retries": "retries",
    "message_timeout_ms": "delivery_timeout_ms",
    "partitioner": "selector",
    "partitioner_class": "selector",
    "queue_buffering_max_kbytes": "buffer_memory",
    "queue_buffering_max_messages": "buffer_memory",
    "queue_buffering_max_ms": "linger_ms",
    "request_required_acks": "acks",
    "sasl_mechanisms": "sasl_mechanism",
}

_CONSUMER = re.compile(
    r"group_\w+|fetch_\w+|max_poll_\w+|auto_offset_reset|enable_auto_commit|isolation_level"
    r"|auto_commit_interval_ms|session_timeout_ms|heartbeat_interval_ms|(key|value)_deserializer"
    r"|max_partition_fetch_bytes|partition_assignment_strategy"
)

_JAVA = """
    client_dns_lookup client_rack config_providers enable_metrics_push interceptor_classes
    metadata_max_idle_ms metadata_recovery_rebootstrap_trigger_ms metadata_recovery_strategy
    receive_buffer_bytes security_providers send_buffer_bytes
"""
_LIBRDKAFKA = """
    allow_auto_create_topics api_version_fallback_ms api_version_request batch_num_messages
    broker_address_family broker_version_fallback debug delivery_report_only_error
    enable_gapless_guarantee enable_ssl_certificate_verification log_level logger
    sticky_partitioning_linger_ms topic_metadata_refresh_interval_ms
"""
_PYTHON_CLIENTS = "api_version api_version_auto_timeout_ms kafka_client loop socks5_proxy"

# A pattern for their names, and what to do instead. The first match counts.
_ADVICE = {
    r"metadata_broker_list": "put the addresses in the target, as kafka://host:port,host:port",
    r"transactional_id|transaction_\w+": "it has no Kafka transactions",
    r"sasl_(kerberos|oauthbearer|oauth|login|client)_\w+": "it has SASL PLAIN and SCRAM only",
    r"on_delivery|dr_cb|dr_msg_cb|error_cb": "use delivery.add_done_callback()",
    r"stats_cb|statistics_interval_ms|metrics?_\w+": "use metrics()",
    r"(schema_registry|basic_auth)_\w+": "give it to your own serializer",
    _CONSUMER.pattern: "it belongs to a consumer",
    r"(ssl|sasl|socket|partitioner|config_providers)_\w+": "remove it",
    "|".join(f"{_JAVA} {_LIBRDKAFKA} {_PYTHON_CLIENTS}".split()): "remove it",
}


def translate(name: str, value: object) -> dict[str, object] | None:
    """The options that mean what this setting does, perhaps none. None if it isn't listed here."""
    text = str(value).lower() if isinstance(value, bool) else value
    if not isinstance(text, str):
        return None
    if (name, text) in _ALREADY_SO or (name in _SERIALIZERS and _TEXT_OR_BYTES.fullmatch(text)):
        return {}
    if selector := _SELECTORS.get((name, text)):
        return {"selector": selector()}
    return None


def is_java_serializer(name: str, value: object) -> bool:
    return name in _SERIALIZERS and isinstance(value, str) and bool(_JAVA_CLASS.fullmatch(value))


def is_for_consumers(name: str) -> bool:
    return bool(_CONSUMER.fullmatch(name))


def advice_for(name: str, dotted: bool) -> str | None:
    """What to do about a known Kafka option that we lack; None for any other name."""
    if ours := _RENAMED.get(name):
        return f"use {ours.replace('_', '.') if dotted else ours}"
    return next((say for pattern, say in _ADVICE.items() if re.fullmatch(pattern, name)), None)
