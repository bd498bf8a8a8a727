"""The client side of Kafka's producer protocol. Each module uses only those below it.

transport           the sender as a producer's target
adapter             hands a producer's batches to the sender
replacing           places records again when their topic is replaced
sender              puts batches into Produce requests, for a producer or a spool
transactions        a transactional producer's requests to its coordinators
partition           one partition's sequence numbers and retries
splitting           cuts a batch that a broker cannot take whole
cluster             leaders and the producer id
brokers             the connections to one cluster, and requests that any broker can answer
connection          requests and replies on one connection
settings            the options, checked
oauth               the OAUTHBEARER options; `oidc` and `token_sources` fetch tokens
tokens              keeps a token fresh, and logs in with it
sasl                logs in with a password; `jaas` reads Java's line for a login
handshake           the first requests on a connection
failure             Kafka's error codes, and what each means for a producer
transaction_protocol    the bytes of a transaction's requests
protocol            the bytes of every other request but Produce
wire                primitive types, and the bytes of Produce
encoding            records to batch bytes and back
"""
