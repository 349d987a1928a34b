/*
 * Ends every kind of wait in every possible way and prints the results, for comparison between
 * implementations of State Threads. It therefore uses nothing but ST 1.9's interface.
 */
#include <st.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

constexpr st_utime_t SHORT_TIMEOUT_US = 2000;
constexpr st_utime_t SLEEP_US = 200000; /* long enough for the main thread to act during it */
constexpr st_utime_t LONG_TIMEOUT_US = 60000000;
constexpr int INITIAL_ERRNO = EDOM;

enum call {
    COND_WAIT,
    MUTEX_LOCK,
    JOIN,
    SLEEP,
    POLL,
    NETFD_POLL,
    READ,
    READ_AFTER_SHORT_READ,
    READV,
    RECVFROM,
    RECVMSG,
    ACCEPT,
    WRITE,
    CALL_COUNT,
};

enum scenario {
    TIMEOUT,
    WAKEUP,
    INTERRUPT,
    INTERRUPT_BEFORE_CALL,
    INTERRUPT_THEN_WAKEUP,
    WAKEUP_THEN_INTERRUPT,
    READY,
    READY_AND_INTERRUPTED,
    SCENARIO_COUNT,
};

static const char *const call_names[CALL_COUNT] = {
    "st_cond_timedwait", "st_mutex_lock", "st_thread_join", "st_usleep",
    "st_poll",           "st_netfd_poll", "st_read",        "st_read after a short read",
    "st_readv",          "st_recvfrom",   "st_recvmsg",     "st_accept",
    "st_write",
};

static const char *const scenario_names[SCENARIO_COUNT] = {
    "timeout",
    "wake-up",
    "interrupt",
    "interrupt before the call",
    "interrupt, then wake-up",
    "wake-up, then interrupt",
    "ready",
    "ready and interrupted",
};

static struct {
    enum call call;
    enum scenario scenario;
    st_thread_t waiter, child;
    bool has_other_thread_run;
    st_cond_t cond;
    st_mutex_t mutex;
    st_netfd_t fd, control_fd;
    int peer_fd, control_peer_fd;
    struct sockaddr_un address;
    socklen_t address_size;
} state;

static char buffer[1 << 20];

static void check(bool is_successful, const char *operation)
{
    if (!is_successful) {
        perror(operation);
        exit(EXIT_FAILURE);
    }
}

static st_netfd_t open_socket_pair(int *peer_fd)
{
    int fds[2];

    check(socketpair(AF_UNIX, SOCK_STREAM, 0, fds) == 0, "socketpair");
    *peer_fd = fds[1];
    return st_netfd_open_socket(fds[0]);
}

static st_netfd_t open_listener(int *client_fd)
{
    const int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    struct sockaddr *const address = (struct sockaddr *)&state.address;

    /* An address with no path makes Linux choose an abstract one. */
    state.address = (struct sockaddr_un){.sun_family = AF_UNIX};
    state.address_size = sizeof state.address;
    check(fd >= 0 && bind(fd, address, sizeof(sa_family_t)) == 0 && listen(fd, 1) == 0 &&
              getsockname(fd, address, &state.address_size) == 0,
          "listen");
    *client_fd = socket(AF_UNIX, SOCK_STREAM, 0);
    return st_netfd_open_socket(fd);
}

static void *wait_on_cond(void *)
{
    st_cond_wait(state.cond);
    return nullptr;
}

static void *record_run(void *)
{
    state.has_other_thread_run = true;
    return nullptr;
}

static long make_call(st_utime_t timeout)
{
    struct iovec vector = {buffer, 8};
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    struct pollfd pollfd = {.fd = st_netfd_fileno(state.fd), .events = POLLIN};
    st_netfd_t client;

    /* clang-format off */
    switch (state.call) {
    case COND_WAIT:  return st_cond_timedwait(state.cond, timeout);
    case MUTEX_LOCK: return st_mutex_lock(state.mutex);
    case JOIN:       return st_thread_join(state.child, nullptr);
    case SLEEP:      return st_usleep(timeout < SLEEP_US ? timeout : SLEEP_US);
    case POLL:       return st_poll(&pollfd, 1, timeout);
    case NETFD_POLL: return st_netfd_poll(state.fd, POLLIN, timeout);
    case READV:      return st_readv(state.fd, &vector, 1, timeout);
    case RECVFROM:   return st_recvfrom(state.fd, buffer, 8, nullptr, nullptr, timeout);
    case RECVMSG:    return st_recvmsg(state.fd, &message, 0, timeout);
    case WRITE:      return st_write(state.fd, "x", 1, timeout);
    case ACCEPT:
        client = st_accept(state.fd, nullptr, nullptr, timeout);
        return client ? st_netfd_close(client) : -1;
    default:         return st_read(state.fd, buffer, 8, timeout);
    }
    /* clang-format on */
}

/* Causes the event that the call waits for. Does not switch. */
static void cause_event(void)
{
    const int saved_errno = errno;

    if (state.call == COND_WAIT || state.call == JOIN)
        st_cond_signal(state.cond);
    else if (state.call == MUTEX_LOCK)
        st_mutex_unlock(state.mutex);
    else if (state.call == SLEEP)
        usleep(SLEEP_US + SHORT_TIMEOUT_US);
    else if (state.call == ACCEPT)
        check(connect(state.peer_fd, (struct sockaddr *)&state.address, state.address_size) == 0,
              "connect");
    else if (state.call == WRITE)
        check(read(state.peer_fd, buffer, sizeof buffer) > 0, "read");
    else
        check(write(state.peer_fd, "x", 1) == 1, "write");
    errno = saved_errno;
}

static void *run_waiter(void *)
{
    const bool is_ready = state.scenario >= READY;

    if (state.scenario == INTERRUPT_BEFORE_CALL || state.scenario == READY_AND_INTERRUPTED)
        st_thread_interrupt(st_thread_self());
    st_thread_create(record_run, nullptr, 0, 0);
    errno = INITIAL_ERRNO;

    const long result = make_call(state.scenario == TIMEOUT ? SHORT_TIMEOUT_US : LONG_TIMEOUT_US);

    /* A call that succeeds may leave the EAGAIN of an earlier attempt, but no other value. */
    const int error = result >= 0 && errno == EAGAIN ? INITIAL_ERRNO : errno;

    printf("%s, %s: %ld, %s", call_names[state.call], scenario_names[state.scenario], result,
           error == INITIAL_ERRNO ? "errno unchanged" : strerror(error));
    if (!is_ready || state.call != READ_AFTER_SHORT_READ) /* which may switch here */
        printf(", %s", state.has_other_thread_run ? "switched" : "did not switch");
    printf(", %s", st_usleep(0) < 0 ? "interrupt pending" : "no interrupt pending");
    if (state.call >= POLL)
        printf(", next call %ld", make_call(ST_UTIME_NO_WAIT));
    if (state.call == JOIN && result == 0)
        state.child = nullptr;
    if (state.call == MUTEX_LOCK && result == 0)
        st_mutex_unlock(state.mutex);
    putchar('\n');
    return nullptr;
}

/* Runs after the poll that also wakes the waiter, and before the waiter. */
static void *interrupt_after_poll(void *)
{
    st_read(state.control_fd, buffer, 1, LONG_TIMEOUT_US);
    st_thread_interrupt(state.waiter);
    return nullptr;
}

static void *interrupt_waiter(void *)
{
    st_thread_interrupt(state.waiter);
    return nullptr;
}

static void set_up(enum call call, enum scenario scenario)
{
    state = (typeof(state)){.call = call, .scenario = scenario};
    state.cond = st_cond_new();
    state.mutex = st_mutex_new();
    state.control_fd = open_socket_pair(&state.control_peer_fd);
    state.fd = call == ACCEPT ? open_listener(&state.peer_fd) : open_socket_pair(&state.peer_fd);
    if (call == MUTEX_LOCK)
        st_mutex_lock(state.mutex);
    if (call == JOIN)
        state.child = st_thread_create(wait_on_cond, nullptr, 1, 0);
    if (call == WRITE)
        st_write(state.fd, buffer, sizeof buffer, ST_UTIME_NO_WAIT);
    if (call == READ_AFTER_SHORT_READ) {
        make_call(1);
        cause_event();
        make_call(LONG_TIMEOUT_US);
    }
    if (scenario == WAKEUP_THEN_INTERRUPT && call >= SLEEP)
        st_thread_create(interrupt_after_poll, nullptr, 0, 0);
    st_usleep(1);
}

static void tear_down(void)
{
    if (state.child) {
        st_cond_signal(state.cond);
        st_thread_join(state.child, nullptr);
    }
    st_mutex_unlock(state.mutex);
    check(st_cond_destroy(state.cond) == 0 && st_mutex_destroy(state.mutex) == 0, "destroy");
    check(st_netfd_close(state.fd) == 0 && st_netfd_close(state.control_fd) == 0, "close");
    close(state.peer_fd);
    close(state.control_peer_fd);
}

static void run_scenario(enum call call, enum scenario scenario)
{
    set_up(call, scenario);
    if (scenario >= READY) {
        cause_event();
        if (call == JOIN)
            st_usleep(1);
    }
    state.waiter = st_thread_create(run_waiter, nullptr, 1, 0);
    st_thread_join(st_thread_create(record_run, nullptr, 1, 0), nullptr);
    if (scenario == INTERRUPT || scenario == INTERRUPT_THEN_WAKEUP)
        st_thread_interrupt(state.waiter);
    if (scenario == WAKEUP_THEN_INTERRUPT && call >= SLEEP)
        check(write(state.control_peer_fd, "x", 1) == 1, "write");
    if (scenario == WAKEUP || scenario == INTERRUPT_THEN_WAKEUP ||
        scenario == WAKEUP_THEN_INTERRUPT)
        cause_event();
    /* This thread runs after the child has exited, which wakes the joiner. */
    if (scenario == WAKEUP_THEN_INTERRUPT && call == JOIN)
        st_thread_create(interrupt_waiter, nullptr, 0, 0);
    if (scenario == WAKEUP_THEN_INTERRUPT && call < JOIN)
        st_thread_interrupt(state.waiter);
    st_thread_join(state.waiter, nullptr);
    tear_down();
}

static bool is_applicable(enum call call, enum scenario scenario)
{
    if (call == MUTEX_LOCK || call == JOIN)
        return scenario != TIMEOUT;
    return scenario < READY || call > SLEEP;
}

int main(void)
{
    check(st_init() == 0, "st_init");
    for (enum call call = 0; call < CALL_COUNT; call++)
        for (enum scenario scenario = 0; scenario < SCENARIO_COUNT; scenario++)
            if (is_applicable(call, scenario))
                run_scenario(call, scenario);
    puts("done");
    return EXIT_SUCCESS;
}
