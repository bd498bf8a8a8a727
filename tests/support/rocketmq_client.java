// RocketMQ's own Java client, driven over loopback: one JSON command and one reply a connection.

import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.JSONObject;
import java.io.*;
import java.net.*;
import java.nio.charset.StandardCharsets;
import java.util.*;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.*;

@SuppressWarnings("deprecation")
class Client {
    static DefaultMQPullConsumer consumer;
    static DefaultMQProducer producer;

    public static void main(String[] args) throws Exception {
        var credentials = new SessionCredentials(args[2], args[3], null);
        consumer = new DefaultMQPullConsumer("readers", new AclClientRPCHook(credentials));
        consumer.setNamesrvAddr(args[1]);
        consumer.start();
        producer = new DefaultMQProducer("writers");
        producer.setNamesrvAddr(args[1]);
        producer.setSendMsgTimeout(30_000);
        producer.start();
        var server = new ServerSocket(Integer.parseInt(args[0]), 8, InetAddress.getLoopbackAddress());
        System.out.println("boot success");
        while (true) {
            try (Socket socket = server.accept()) {
                var lines = new InputStreamReader(socket.getInputStream(), StandardCharsets.UTF_8);
                var request = JSON.parseObject(new BufferedReader(lines).readLine());
                socket.getOutputStream().write(JSON.toJSONBytes(answer(request)));
            }
        }
    }

    static Map<String, Object> answer(JSONObject request) {
        String topic = request.getString("topic");
        try {
            return Map.of("result", switch (request.getString("command")) {
                case "create" -> create(topic, request);
                case "read" -> read(topic, request.getString("tags"));
                case "hash" -> hash(topic, request.getJSONArray("args"));
                case "send" -> send(topic, request);
                default -> throw new IllegalArgumentException("unknown command");
            });
        } catch (Exception error) {
            return Map.of("error", error.toString());
        }
    }

    static MQClientAPIImpl api() {
        return consumer.getDefaultMQPullConsumerImpl().getRebalanceImpl().getmQClientFactory()
            .getMQClientAPIImpl();
    }

    /** Returns once the name server knows the topic on every broker. */
    static boolean create(String topic, JSONObject request) throws Exception {
        int queues = request.getIntValue("queues");
        var addresses = request.getJSONArray("addresses");
        for (Object address : addresses) {
            api().createTopic((String) address, "TBW102", new TopicConfig(topic, queues, queues), 60_000);
        }
        for (int tries = 0; ; tries++, Thread.sleep(50)) {
            try {
                var route = api().getTopicRouteInfoFromNameServer(topic, 60_000);
                if (route.getQueueDatas().size() == addresses.size()) return true;
            } catch (Exception notYet) {
                if (tries > 1200) throw notYet;
            }
        }
    }

    static List<Object> read(String topic, String tags) throws Exception {
        List<Object> found = new ArrayList<>();
        consumer.getDefaultMQPullConsumerImpl().getRebalanceImpl().getmQClientFactory()
            .updateTopicRouteInfoFromNameServer(topic);
        for (MessageQueue queue : producer.fetchPublishMessageQueues(topic)) {
            for (long offset = 0; ; ) {
                PullResult pulled = consumer.pull(queue, tags, offset, 1000, 60_000);
                if (pulled.getPullStatus() == PullStatus.FOUND) {
                    for (MessageExt message : pulled.getMsgFoundList()) found.add(describe(message));
                } else if (pulled.getPullStatus() != PullStatus.NO_MATCHED_MSG) {
                    break;
                }
                offset = pulled.getNextBeginOffset();
            }
        }
        return found;
    }

    static Map<String, Object> describe(MessageExt message) {
        Map<String, Object> fields = new HashMap<>();
        fields.put("body", Base64.getEncoder().encodeToString(message.getBody()));
        fields.put("tag", message.getTags());
        fields.put("key", message.getKeys());
        fields.put("properties", message.getProperties());
        fields.put("id", message.getMsgId());
        fields.put("offset_id", ((MessageClientExt) message).getOffsetMsgId());
        fields.put("broker", message.getBrokerName());
        fields.put("queue", message.getQueueId());
        fields.put("offset", message.getQueueOffset());
        fields.put("born", message.getBornTimestamp());
        fields.put("stored", message.getStoreTimestamp());
        fields.put("stored_size", message.getStoreSize());
        return fields;
    }

    /** JSON gives a String, an Integer, or a Long for a number that needs one. */
    static List<Object> hash(String topic, List<Object> args) throws Exception {
        List<MessageQueue> queues = producer.fetchPublishMessageQueues(topic);
        List<Object> picks = new ArrayList<>();
        for (Object arg : args) {
            MessageQueue queue = new SelectMessageQueueByHash().select(queues, null, arg);
            picks.add(List.of(queue.getBrokerName(), queue.getQueueId()));
        }
        return picks;
    }

    /** Sends asynchronously, `batch` messages a request; returns the seconds until the last reply. */
    static double send(String topic, JSONObject request) throws Exception {
        int count = request.getIntValue("count"), batch = request.getIntValue("batch");
        int window = request.getIntValue("window");
        byte[][] bodies = request.getJSONArray("bodies").stream()
            .map(body -> Base64.getDecoder().decode((String) body)).toArray(byte[][]::new);
        var permits = new Semaphore(window);
        var failures = new AtomicInteger();
        var callback = new SendCallback() {
            public void onSuccess(SendResult result) { permits.release(); }
            public void onException(Throwable error) { failures.incrementAndGet(); permits.release(); }
        };
        long start = System.nanoTime();
        for (int sent = 0; sent < count; sent += batch) {
            permits.acquire();
            if (batch == 1) {
                producer.send(new Message(topic, bodies[sent % bodies.length]), callback);
                continue;
            }
            List<Message> messages = new ArrayList<>();
            for (int i = sent; i < Math.min(sent + batch, count); i++) {
                messages.add(new Message(topic, bodies[i % bodies.length]));
            }
            producer.send(messages, callback);
        }
        permits.acquire(window);
        if (failures.get() > 0) throw new IllegalStateException(failures + " sends failed");
        return (System.nanoTime() - start) / 1e9;
    }
}
