// gRPC's synchronous client, against a server in this process. The messages are raw bytes, so the
// suite calls what a generated stub calls.
#include "cxx_threads.h"

#pragma GCC diagnostic ignored "-Wcpp" // Abseil includes <ciso646>, which libstdc++ warns about

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/impl/client_unary_call.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/sync_stream.h>
#include <mutex>

using namespace std::chrono_literals;
using grpc::internal::RpcMethod;

// Echoes each message, but only once `batch_size` calls are waiting for a reply.
class EchoService : public grpc::CallbackGenericService
{
  public:
    explicit EchoService(size_t size) : batch_size(size)
    {
    }

    size_t get_waiting_count()
    {
        const std::lock_guard lock(mutex);

        return waiting_calls.size();
    }

  private:
    struct Call : grpc::ServerGenericBidiReactor {
        explicit Call(EchoService &owner) : service(owner)
        {
            StartRead(&message);
        }

        void OnReadDone(bool ok) override
        {
            ok ? service.add_call(this) : Finish({});
        }
        void OnWriteDone(bool ok) override
        {
            ok ? StartRead(&message) : Finish({});
        }
        void OnDone() override
        {
            delete this;
        }

        void OnCancel() override
        {
            if (service.remove_call(this))
                Finish(grpc::Status::CANCELLED);
        }

        EchoService &service;
        grpc::ByteBuffer message;
        bool is_cancelled = false; // guarded by service.mutex
    };

    Call *CreateReactor(grpc::GenericCallbackServerContext *) override
    {
        return new Call(*this);
    }

    void add_call(Call *new_call)
    {
        std::unique_lock lock(mutex);

        if (new_call->is_cancelled) {
            lock.unlock();
            new_call->Finish(grpc::Status::CANCELLED);
            return;
        }
        waiting_calls.push_back(new_call);
        if (waiting_calls.size() < batch_size)
            return;

        const std::list<Call *> batch = std::exchange(waiting_calls, {});

        lock.unlock();
        for (Call *call : batch)
            call->StartWrite(&call->message);
    }

    bool remove_call(Call *call)
    {
        const std::lock_guard lock(mutex);

        call->is_cancelled = true;
        return waiting_calls.remove(call) > 0;
    }

    const size_t batch_size;
    std::mutex mutex;
    std::list<Call *> waiting_calls;
};

static grpc::ByteBuffer encode_message(const std::string &text)
{
    const grpc::Slice slice(text);

    return {&slice, 1};
}

static std::string decode_message(const grpc::ByteBuffer &message)
{
    grpc::Slice slice;

    CHECK(message.DumpToSingleSlice(&slice).ok());
    return {slice.begin(), slice.end()};
}

// A server on a loopback port, and a channel to it.
struct Fixture {
    explicit Fixture(size_t batch_size) : service(batch_size)
    {
        grpc::ServerBuilder builder;
        grpc::ChannelArguments arguments;
        int port = 0;

        builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
        builder.RegisterCallbackGenericService(&service);
        server = builder.BuildAndStart();
        CHECK(server);
        arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
        channel = grpc::CreateCustomChannel("ipv4:127.0.0.1:" + std::to_string(port),
                                            grpc::InsecureChannelCredentials(), arguments);
    }

    grpc::StatusCode call_echo(grpc::ClientContext &context, const std::string &text) const
    {
        grpc::ByteBuffer reply;
        const grpc::Status status = grpc::internal::BlockingUnaryCall(
            channel.get(), RpcMethod("/test/Echo", RpcMethod::NORMAL_RPC), &context,
            encode_message(text), &reply);

        CHECK(!status.ok() || decode_message(reply) == text);
        return status.error_code();
    }

    EchoService service;
    std::unique_ptr<grpc::Server> server;
    std::shared_ptr<grpc::Channel> channel;
    Ticker ticker;
};

HOOKED_TEST(unary_calls_overlap)
{
    constexpr int CLIENT_COUNT = 100, ROUND_COUNT = 5;
    const Fixture fixture(CLIENT_COUNT);

    run_threads(ThreadKind::SAME_VP, CLIENT_COUNT, [&](int index) {
        for (int round = 0; round < ROUND_COUNT; round++) {
            grpc::ClientContext context;

            if (index == 0)
                Ticker::wait_for_ticks();
            CHECK_EQ(fixture.call_echo(context, std::to_string(index * ROUND_COUNT + round)),
                     grpc::OK);
        }
    });
}

HOOKED_TEST(streams_overlap)
{
    constexpr int CLIENT_COUNT = 10, MESSAGE_COUNT = 20;
    const Fixture fixture(CLIENT_COUNT);

    CHECK(fixture.channel->WaitForConnected(std::chrono::system_clock::now() + 30s));
    run_threads(ThreadKind::SAME_VP, CLIENT_COUNT, [&](int index) {
        using Factory =
            grpc::internal::ClientReaderWriterFactory<grpc::ByteBuffer, grpc::ByteBuffer>;
        grpc::ClientContext context;
        const std::unique_ptr<grpc::ClientReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>> stream(
            Factory::Create(fixture.channel.get(),
                            RpcMethod("/test/Echo", RpcMethod::BIDI_STREAMING), &context));

        for (int number = 0; number < MESSAGE_COUNT; number++) {
            const std::string text(number * KIB, static_cast<char>('a' + index));
            grpc::ByteBuffer reply;

            CHECK(stream->Write(encode_message(text)) && stream->Read(&reply));
            CHECK(decode_message(reply) == text);
        }
        CHECK(stream->WritesDone() && stream->Finish().ok());
    });
}

HOOKED_TEST(a_deadline_or_another_thread_ends_a_call)
{
    Fixture fixture(SIZE_MAX);
    grpc::ClientContext cancelled, expiring;
    const Thread caller(ThreadKind::SAME_VP,
                        [&] { CHECK_EQ(fixture.call_echo(cancelled, "a"), grpc::CANCELLED); });

    while (fixture.service.get_waiting_count() == 0)
        Ticker::wait_for_ticks();

    const unsigned tick_count = Ticker::get_tick_count();

    expiring.set_deadline(std::chrono::system_clock::now() + 300ms);
    CHECK_EQ(fixture.call_echo(expiring, "b"), grpc::DEADLINE_EXCEEDED);
    CHECK_OP(Ticker::get_tick_count(), >, tick_count);
    cancelled.TryCancel();
}

HOOKED_TEST(a_completion_queue_times_out_and_shuts_down)
{
    const Ticker ticker;
    grpc::CompletionQueue queue;
    void *tag;
    bool ok;
    const auto deadline = std::chrono::system_clock::now() + 20ms;

    CHECK_EQ(queue.AsyncNext(&tag, &ok, deadline), grpc::CompletionQueue::TIMEOUT);
    CHECK(std::chrono::system_clock::now() >= deadline - 1ms); // gRPC counts milliseconds

    const Thread peer(ThreadKind::SAME_VP, [&] {
        Ticker::wait_for_ticks();
        queue.Shutdown();
    });

    CHECK(!queue.Next(&tag, &ok));
}

HOOKED_TEST(destroying_the_vp_ends_a_wait)
{
    grpc::CompletionQueue queue;
    void *tag;
    bool ok;

    spawn_and_run(
        [](void *arg) -> void * {
            void *own_tag;
            bool own_ok;

            FAIL("Next() returned %d",
                 static_cast<grpc::CompletionQueue *>(arg)->Next(&own_tag, &own_ok));
        },
        &queue);
    st_destroy();
    queue.Shutdown();
    CHECK(!queue.Next(&tag, &ok));
}
