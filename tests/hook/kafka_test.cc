// librdkafka, whose calls wait for its worker threads, against its mock cluster on loopback.
#include "cxx_threads.h"

#include <array>
#include <librdkafka/rdkafka.h>
#include <librdkafka/rdkafka_mock.h>
#include <map>
#include <memory>
#include <string>

constexpr int TIMEOUT_MS = TEST_TIMEOUT_US / MILLISECOND;
constexpr int PARTITION_COUNT = 4, MESSAGE_COUNT = 25, BROKER_ID = 1;
constexpr const char *TOPIC = "events";

using Client = std::unique_ptr<rd_kafka_t, decltype(&rd_kafka_destroy)>;
using Topic = std::unique_ptr<rd_kafka_topic_t, decltype(&rd_kafka_topic_destroy)>;
using Settings = std::map<std::string, std::string>;

// Increments the counter that the message was produced with.
static void count_delivery(rd_kafka_t *, const rd_kafka_message_t *message, void *)
{
    CHECK_EQ(message->err, RD_KAFKA_RESP_ERR_NO_ERROR);
    ++*static_cast<int *>(message->_private);
}

static Client create_client(rd_kafka_type_t type, Settings settings)
{
    rd_kafka_conf_t *const configuration = rd_kafka_conf_new();
    std::array<char, 256> error;

    settings["log_level"] = "0";
    for (const auto &[name, value] : settings)
        if (rd_kafka_conf_set(configuration, name.c_str(), value.c_str(), error.data(),
                              error.size()) != RD_KAFKA_CONF_OK)
            FAIL("%s", error.data());
    if (type == RD_KAFKA_PRODUCER)
        rd_kafka_conf_set_dr_msg_cb(configuration, count_delivery);

    Client client(rd_kafka_new(type, configuration, error.data(), error.size()), rd_kafka_destroy);

    if (!client)
        FAIL("%s", error.data());
    return client;
}

static Topic open_topic(const Client &client)
{
    return {rd_kafka_topic_new(client.get(), TOPIC, nullptr), rd_kafka_topic_destroy};
}

// A cluster of one broker.
struct Cluster {
    Cluster()
    {
        CHECK_EQ(rd_kafka_mock_topic_create(mock.get(), TOPIC, PARTITION_COUNT, 1), 0);
    }

    [[nodiscard]] Client connect_client(rd_kafka_type_t type, Settings settings = {}) const
    {
        settings["bootstrap.servers"] = rd_kafka_mock_cluster_bootstraps(mock.get());
        return create_client(type, settings);
    }

    Ticker ticker;
    Client owner = create_client(RD_KAFKA_PRODUCER, {});
    std::unique_ptr<rd_kafka_mock_cluster_t, decltype(&rd_kafka_mock_cluster_destroy)> mock{
        rd_kafka_mock_cluster_new(owner.get(), 1), rd_kafka_mock_cluster_destroy};
};

static void produce_number(const Topic &topic, int partition, int number, int *delivered_count)
{
    CHECK_EQ(rd_kafka_produce(topic.get(), partition, RD_KAFKA_MSG_F_COPY | RD_KAFKA_MSG_F_BLOCK,
                              &number, sizeof number, nullptr, 0, delivered_count),
             0);
}

static void check_message(rd_kafka_message_t *message, int expected)
{
    CHECK(message);
    CHECK_EQ(message->err, RD_KAFKA_RESP_ERR_NO_ERROR);
    CHECK(message->len == sizeof expected && !memcmp(message->payload, &expected, message->len));
    rd_kafka_message_destroy(message);
}

// Consumers wait for producers, which wait for queue space, which the poller frees.
HOOKED_TEST(producers_and_consumers_share_a_vp)
{
    const Cluster cluster;
    const Client producer = cluster.connect_client(
                     RD_KAFKA_PRODUCER,
                     {{"queue.buffering.max.messages", "3"}, {"linger.ms", "0"}}),
                 consumer =
                     cluster.connect_client(RD_KAFKA_CONSUMER, {{"fetch.wait.max.ms", "10"}});
    const Topic output = open_topic(producer), input = open_topic(consumer);
    int delivered_count = 0;
    const Thread poller(ThreadKind::SAME_VP, [&] {
        while (delivered_count < PARTITION_COUNT * MESSAGE_COUNT)
            CHECK_OP(rd_kafka_poll(producer.get(), TIMEOUT_MS), >, 0);
    });

    run_threads(ThreadKind::SAME_VP, PARTITION_COUNT, [&](int partition) {
        const Thread writer(ThreadKind::SAME_VP, [&] {
            Ticker::wait_for_ticks();
            for (int number = 0; number < MESSAGE_COUNT; number++)
                produce_number(output, partition, number, &delivered_count);
        });

        CHECK_EQ(rd_kafka_consume_start(input.get(), partition, 0), 0);
        for (int number = 0; number < MESSAGE_COUNT; number++)
            check_message(rd_kafka_consume(input.get(), partition, TIMEOUT_MS), number);
        CHECK_EQ(rd_kafka_consume_stop(input.get(), partition), 0);
    });
}

HOOKED_TEST(a_flush_times_out_and_then_waits_for_the_broker)
{
    const Cluster cluster;
    int delivered_count = 0;

    CHECK_EQ(rd_kafka_mock_broker_set_down(cluster.mock.get(), BROKER_ID), 0);

    const Client producer =
        cluster.connect_client(RD_KAFKA_PRODUCER, {{"reconnect.backoff.ms", "10"}});
    const Topic topic = open_topic(producer);
    const int64_t start_time = get_monotonic_time();
    const unsigned tick_count = Ticker::get_tick_count();

    produce_number(topic, 0, 1, &delivered_count);
    CHECK_EQ(rd_kafka_flush(producer.get(), 100), RD_KAFKA_RESP_ERR__TIMED_OUT);
    CHECK_OP(get_monotonic_time() - start_time, >=, 99 * MILLISECOND); // it counts milliseconds
    CHECK_OP(Ticker::get_tick_count(), >, tick_count);

    const Thread starter(ThreadKind::SAME_VP, [&] {
        Ticker::wait_for_ticks();
        CHECK_EQ(rd_kafka_mock_broker_set_up(cluster.mock.get(), BROKER_ID), 0);
    });

    CHECK_EQ(rd_kafka_flush(producer.get(), TIMEOUT_MS), RD_KAFKA_RESP_ERR_NO_ERROR);
    CHECK_EQ(delivered_count, 1);
}

HOOKED_TEST(metadata_requests_overlap)
{
    const Cluster cluster;
    const Client client = cluster.connect_client(RD_KAFKA_PRODUCER);
    constexpr int REQUEST_COUNT = 10;
    int started_count = 0;

    CHECK_EQ(rd_kafka_mock_broker_set_rtt(cluster.mock.get(), BROKER_ID, 50), 0);
    run_threads(ThreadKind::SAME_VP, REQUEST_COUNT, [&](int) {
        const rd_kafka_metadata_t *metadata;

        started_count++;
        CHECK_EQ(rd_kafka_metadata(client.get(), 1, nullptr, &metadata, TIMEOUT_MS), 0);
        CHECK_EQ(started_count, REQUEST_COUNT);
        CHECK_EQ(metadata->broker_cnt, 1);
        rd_kafka_metadata_destroy(metadata);
    });
}
