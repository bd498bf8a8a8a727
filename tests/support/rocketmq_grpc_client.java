// RocketMQ's Java client for the gRPC proxy. It prints the key and body of each message it receives.
// Arguments: the proxy's address, a topic, and how many messages to wait for.

import java.time.Duration;
import java.util.*;
import org.apache.rocketmq.client.apis.*;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;

class GrpcClient {
    public static void main(String[] args) throws Exception {
        var configuration = ClientConfiguration.newBuilder()
            .setEndpoints(args[0]).enableSsl(false).setRequestTimeout(Duration.ofSeconds(60)).build();
        var consumer = ClientServiceProvider.loadService().newSimpleConsumerBuilder()
            .setClientConfiguration(configuration)
            .setConsumerGroup("grpc-" + UUID.randomUUID())
            .setAwaitDuration(Duration.ofSeconds(5))
            .setSubscriptionExpressions(Map.of(args[1], FilterExpression.SUB_ALL))
            .build();
        for (int left = Integer.parseInt(args[2]); left > 0; ) {
            for (var message : consumer.receive(32, Duration.ofMinutes(10))) {
                byte[] body = new byte[message.getBody().remaining()];
                message.getBody().get(body);
                String key = String.join(",", message.getKeys());
                System.out.println("message " + key + " " + Base64.getEncoder().encodeToString(body));
                left--;
            }
        }
        System.out.println("all received");
    }
}
