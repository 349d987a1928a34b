/* The contents of thread dumps and overflow reports, and the ways to request a dump. */
#include "report.h"

#include "core/park.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <st_flow.h>
#include <stdio.h>
#include <sys/resource.h>

static st_cond_t unsignalled_cond;

static st_thread_t spawn_named(const char *name, void *(*start)(void *arg), void *arg)
{
    st_thread_t thread = spawn(start, arg);

    CHECK_EQ(st_thread_setname(thread, name), 0);
    st_thread_yield();
    return thread;
}

KEEP_FRAME static void inner(void)
{
    if (!unsignalled_cond)
        unsignalled_cond = st_cond_new();
    st_cond_wait(unsignalled_cond);
    PREVENT_TAIL_CALL;
}

KEEP_FRAME static void *outer(void *unused)
{
    inner();
    PREVENT_TAIL_CALL;
    return unused;
}

/* ---- Threads and their waits ---- */

TEST(a_waiting_thread_shows_its_name_object_stack_and_static_functions)
{
    spawn_named("waiter", outer, nullptr);
    take_dump();
    CHECK_REPORTS("^1 thread waiting \\(condition\\), started at outer\n"
                  "  thread 2 \"waiter\": condition %p for [0-9.]+ s; stack [0-9]{2,4} of 131072 "
                  "bytes\n" ANY_FRAMES FRAME_OF("inner") FRAME_OF("outer")
                      FRAME_OF("thread_main") "\n",
                  (void *)unsignalled_cond);
    CHECK_REPORTS("^1 thread running, primordial\n  thread 1; .*\n" ANY_FRAMES FRAME_OF("main"));
}

static void *join_thread(void *thread)
{
    return AS_POINTER(join(thread));
}

static void *poll_two(void *fds)
{
    const struct pair *const pair = fds;
    struct pollfd pds[] = {{st_netfd_fileno(pair->local), POLLIN, 0},
                           {st_netfd_fileno(pair->peer), POLLIN, 0}};

    return encode_result(st_poll(pds, 2, ST_UTIME_NO_TIMEOUT));
}

static void *wait_on_custom_list(void *list)
{
    static const struct st__wait_type wait_type = {.name = "custom", .abort_mask = ST__INTERRUPT};
    struct st__waiter waiter;

    st__add_waiter(list, &waiter);
    return encode_result(st__park(&wait_type, ST_UTIME_NO_TIMEOUT));
}

TEST(each_state_and_wait_type_is_reported)
{
    static struct st__link list = {&list, &list};
    struct pair pair = open_unix_pair(SOCK_STREAM);
    const int fd = st_netfd_fileno(pair.local);

    spawn_named("joiner", join_thread,
                spawn_named("sleeper", sleep_for, AS_POINTER(TEST_TIMEOUT_US)));
    spawn_named("reader", read_byte, pair.local);
    spawn_named("poller", poll_two, &pair);
    spawn_named("layer", wait_on_custom_list, &list);
    spawn_named("zombie", return_argument, nullptr);
    st_thread_interrupt(spawn_named("woken", outer, nullptr));
    st_thread_setname(spawn(outer, nullptr), "new");
    take_dump();
    CHECK_REPORTS("^VP of OS thread %d: 9 threads", (int)getpid());
    CHECK_REPORTS("\"sleeper\": sleep for [0-9.]+ s, timeout in [1-3][0-9]\\.[0-9]+ s;");
    CHECK_REPORTS("\"joiner\": join thread 2 \"sleeper\" for");
    CHECK_REPORTS("\"reader\": read fd %d for [0-9.]+ s", fd);
    CHECK_REPORTS("\"poller\": poll fd %d and 1 more for", fd);
    CHECK_REPORTS("\"layer\": custom %p for", (void *)&list);
    CHECK_REPORTS("exited, not yet joined, .*\n.*\"zombie\"\n\n");
    CHECK_REPORTS("runnable, started at outer\n.*\"woken\"; .*\n" ANY_FRAMES FRAME_OF("inner"));
    CHECK_REPORTS("not yet started, started at outer\n.*\"new\"\n\n");
}

static void *receive_from(void *chan)
{
    return encode_result(st_chan_recv(chan, nullptr, ST_UTIME_NO_TIMEOUT));
}

static void *send_on(void *chan)
{
    return encode_result(st_chan_send(chan, nullptr, ST_UTIME_NO_TIMEOUT));
}

static void *select_on_two(void *chan)
{
    struct st_case cases[] = {{.op = ST_RECV, .chan = chan}, {.op = ST_RECV, .chan = chan}};

    return encode_result(st_select(cases, COUNT(cases), ST_UTIME_NO_TIMEOUT));
}

TEST(a_wait_on_a_shared_channel_names_it)
{
    st_chan_t empty = st_chan_new(0, 0, ST_CHAN_SHARED), full = st_chan_new(0, 0, ST_CHAN_SHARED);

    spawn_named("receiver", receive_from, empty);
    spawn_named("sender", send_on, full);
    spawn_named("selector", select_on_two, empty);
    take_dump();
    CHECK_REPORTS("\"receiver\": receive %p for", (void *)empty);
    CHECK_REPORTS("\"sender\": send %p for", (void *)full);
    CHECK_REPORTS("\"selector\": select %p and 1 more for", (void *)empty);
}

TEST(threads_and_selects_that_share_a_channels_queue_show_one_object)
{
    st_chan_t chan = st_chan_new(0, 0, 0);
    void *object;

    for (int i = 0; i < 3; i++) {
        spawn_and_run(receive_from, chan);
        spawn_and_run(receive_from, chan);
        spawn_and_run(select_on_two, chan);
    }
    CHECK_EQ(sscanf(strstr(take_dump(), ": select "), ": select %p", &object), 1);
    CHECK_EQ(count_in_report(": receive %p for", object), 6);
}

TEST(a_wait_is_timed_from_its_start)
{
    spawn_and_run(outer, nullptr);
    st_usleep(100 * MILLISECOND);
    take_dump();
    CHECK_REPORTS("condition 0x[0-9a-f]+ for (0\\.[1-9]|[1-9][0-9]?\\.)");
}

TEST(a_name_cannot_forge_a_line)
{
    st_thread_setname(st_thread_self(), "a\"\nDEADLOCK\\");
    take_dump();
    CHECK(strstr(read_report(), "thread 1 \"a\\x22\\x0aDEADLOCK\\x5c\";"));
}

KEEP_FRAME static void *call_generator(void *depth)
{
    call_on_borrowed_stack(depth ? call_generator : outer, nullptr);
    PREVENT_TAIL_CALL;
    return nullptr;
}

TEST(a_backtrace_continues_from_a_borrowed_stack_to_the_previous_one)
{
    spawn_and_run(call_generator, AS_POINTER(1));
    take_dump();
    CHECK_REPORTS(FRAME_OF("inner") FRAME_OF("outer") ANY_FRAMES FRAME_OF("call_on_borrowed_stack")
                      FRAME_OF("call_generator") ANY_FRAMES FRAME_OF("call_on_borrowed_stack")
                          FRAME_OF("call_generator") FRAME_OF("thread_main") "\n");
    CHECK_REPORTS(": 2 threads");
}

static void *(*volatile recurse_pointer)(void *);

KEEP_FRAME static void *recurse(void *depth)
{
    (depth ? recurse_pointer : outer)((char *)depth - (depth != nullptr));
    PREVENT_TAIL_CALL;
    return nullptr;
}

TEST(recursion_takes_one_line)
{
    recurse_pointer = recurse;
    spawn_and_run(recurse, AS_POINTER(500));
    take_dump();
    CHECK_REPORTS(" recurse\\+.*, 50[01] times\n    #5[0-9]{2} thread_main");
}

KEEP_FRAME static void *with_a_variable_frame(void *size)
{
    volatile char *const block = __builtin_alloca_with_align((size_t)size, 64 * 8);

    block[0] = 1;
    inner();
    return AS_POINTER(block[0]);
}

TEST(a_frame_of_variable_size_is_unwound_and_counted)
{
    spawn_and_run(with_a_variable_frame, AS_POINTER(50000));
    take_dump();
    CHECK_REPORTS("stack 5[0-9]{4} of 131072 bytes\n" ANY_FRAMES FRAME_OF("inner")
                      FRAME_OF("with_a_variable_frame") FRAME_OF("thread_main") "\n");
}

/* ---- Deadlocks ---- */

static st_mutex_t locks[64];

static void create_locks(void)
{
    for (int i = 0; i < COUNT(locks); i++)
        CHECK(locks[i] = st_mutex_new());
}

/* Locks locks[indexes / 100] and then locks[indexes % 100], and exits holding both. */
static void *lock_two(void *indexes)
{
    st_mutex_lock(locks[(intptr_t)indexes / 100]);
    st_usleep(0);
    st_mutex_lock(locks[(intptr_t)indexes % 100]);
    return nullptr;
}

static void run_until_blocked(void)
{
    st_usleep(0);
    st_usleep(0);
}

TEST(only_the_threads_in_a_cycle_are_marked_deadlocked)
{
    create_locks();
    spawn(lock_two, AS_POINTER(301));
    spawn(lock_two, AS_POINTER(1));
    spawn(lock_two, AS_POINTER(102));
    spawn(lock_two, AS_POINTER(200));
    run_until_blocked();
    take_dump();
    CHECK_REPORTS("^DEADLOCK of 3 threads\n"
                  "  thread 4: mutex %p held by thread 5\n"
                  "  thread 5: mutex %p held by thread 3\n"
                  "  thread 3: mutex %p held by thread 4\n\n",
                  (void *)locks[2], (void *)locks[0], (void *)locks[1]);
    CHECK_EQ(count_in_report("^DEADLOCK"), 1);
    CHECK_EQ(count_in_report("DEADLOCKED$"), 3);
    CHECK_REPORTS("thread 2: mutex %p held by thread 4 .* bytes$", (void *)locks[1]);
}

TEST(a_mutex_whose_owner_has_exited_is_no_cycle)
{
    create_locks();
    join(spawn(lock_two, AS_POINTER(1)));
    spawn(lock_two, AS_POINTER(200));
    run_until_blocked();
    take_dump();
    CHECK_REPORTS("thread 3: mutex %p held by thread 2 \\(exited\\)", (void *)locks[0]);
    CHECK_OMITS("DEADLOCK");
}

static void *lock_and_join(void *timeout)
{
    st_mutex_lock(locks[0]);
    return encode_result(st__join(spawn(lock_two, AS_POINTER(100)), nullptr, (st_utime_t)timeout));
}

TEST(a_join_can_close_a_cycle)
{
    create_locks();
    spawn_and_run(lock_and_join, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    run_until_blocked();
    take_dump();
    CHECK_REPORTS("^DEADLOCK of 2 threads\n  thread 2: join thread 3\n  thread 3: mutex");
}

TEST(a_join_with_a_timeout_is_no_deadlock)
{
    create_locks();
    spawn_and_run(lock_and_join, AS_POINTER(TEST_TIMEOUT_US));
    run_until_blocked();
    take_dump();
    CHECK_REPORTS("thread 3: mutex .* held by thread 2");
    CHECK_OMITS("DEADLOCK");
}

TEST(many_deadlocks_are_counted)
{
    create_locks();
    for (int i = 0; i < COUNT(locks); i++)
        spawn(lock_two, AS_POINTER(i * 100 + (i ^ 1)));
    run_until_blocked();
    take_dump();
    CHECK_EQ(count_in_report("^DEADLOCK of 2"), 10);
    CHECK_REPORTS("^and 22 more deadlocks");
}

/* ---- Scale ---- */

static void *lock_and_wait(void *lock)
{
    if (lock)
        st_mutex_lock(lock);
    return outer(nullptr);
}

TEST(a_dump_of_many_threads_is_short_and_lists_the_blocker_first)
{
    const int count = is_instrumented() ? 2000 : 100000;

    create_locks();
    unsignalled_cond = st_cond_new();
    for (int i = 0; i < count - 1; i++)
        CHECK(st_thread_create(lock_and_wait, nullptr, 0, 0));
    spawn_named("owner", lock_and_wait, locks[0]);
    spawn_and_run(lock_two, AS_POINTER(100));
    run_until_blocked();
    CHECK_OP(strlen(take_dump()), <, 8 * KIB);
    CHECK_REPORTS("^%d threads waiting \\(condition\\).*\n.*\"owner\"(.*\n){10}  and %d more\n",
                  count, count - 10);
}

static void *wait_with_a_timeout(void *unused)
{
    st_cond_timedwait(unsignalled_cond, TEST_TIMEOUT_US);
    PREVENT_TAIL_CALL;
    return unused;
}

static void *sleep_forever(void *unused)
{
    st_sleep(-1);
    PREVENT_TAIL_CALL;
    return unused;
}

TEST(threads_are_grouped_whichever_kind_of_thread_ran_after_them)
{
    unsignalled_cond = st_cond_new();
    spawn(wait_with_a_timeout, nullptr);
    spawn_and_run(wait_with_a_timeout, nullptr);
    spawn(sleep_forever, nullptr);
    spawn_and_run(sleep_forever, nullptr);
    take_dump();
    CHECK_EQ(count_in_report("^2 threads waiting"), 2);
}

/* ---- Writing ---- */

static void *dump_to(void *netfd)
{
    return encode_result(st_dump(netfd ? st_netfd_fileno(netfd) : get_report_fd()));
}

TEST(a_full_socket_parks_only_the_caller)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    const size_t fill_size = fill_send_buffer(pair.peer);
    st_thread_t dumper = spawn_and_run(dump_to, pair.peer);
    char start[8];

    discard_bytes(pair.local, fill_size);
    CHECK_EQ(join(dumper), 0);
    CHECK_EQ(st_read_fully(pair.local, start, sizeof start, TEST_TIMEOUT_US), sizeof start);
    CHECK(memcmp(start, "st: dump", sizeof start) == 0);
}

TEST(the_smallest_stack_is_enough_and_nothing_switches)
{
    st_thread_t dumper = st_thread_create(dump_to, nullptr, 1, 1);

    spawn(trace_letter, AS_POINTER('a'));
    CHECK_EQ(join(dumper), 0);
    CHECK_REPORTS("^1 thread not yet started, started at trace_letter");
}

TEST(bad_arguments_are_refused)
{
    CHECK_FAILS(st_dump(-1), EBADF);
    CHECK_FAILS(st_dump_on_signal(SIGUSR1, -1), EBADF);
    CHECK_FAILS(st_dump_on_signal(SIGKILL, STDERR_FILENO), EINVAL);
    CHECK_FAILS(st_dump_on_signal(SIGURG, STDERR_FILENO), EINVAL);
    CHECK_FAILS(st_dump_on_signal(0, STDERR_FILENO), EINVAL);
}

/* ---- Other VPs, and signals ---- */

static sem_t ready;

static void *run_vp(void *start)
{
    CHECK_EQ(st_init(), 0);
    st_thread_setname(st_thread_self(), "remote");
    sem_post(&ready);
    return ((void *(*)(void *))start)(nullptr);
}

static pthread_t start_vp(void *(*start)(void *arg))
{
    pthread_t thread;

    CHECK_EQ(sem_init(&ready, 0, 0), 0);
    CHECK_EQ(pthread_create(&thread, nullptr, run_vp, (void *)start), 0);
    CHECK_EQ(sem_wait(&ready), 0);
    return thread;
}

/* Under load, a responsive VP can miss the 500 ms timeout. */
static void dump_until_all_answer(void)
{
    for (int attempt = 0; strstr(take_dump(), "no answer"); attempt++)
        CHECK_OP(attempt, <, 20);
}

BARE_TEST(a_vp_that_sleeps_is_woken_to_describe_itself)
{
    start_vp(outer);

    const int descriptor_count = (get_report_fd(), count_descriptors());

    dump_until_all_answer();
    CHECK_REPORTS("\"remote\": condition .*\n" ANY_FRAMES FRAME_OF("inner") FRAME_OF("outer"));
    CHECK_EQ(count_descriptors(), descriptor_count);
    CHECK_EQ(st_init(), 0);
    dump_until_all_answer();
    CHECK_EQ(count_in_report("^VP of OS thread [0-9]+: 1 thread"), 2);
}

static void *dump_repeatedly(void *unused)
{
    for (int i = 0; i < 20; i++)
        CHECK_EQ(st_dump(get_report_fd()), 0);
    return unused;
}

TEST(vps_can_dump_concurrently_and_exit_meanwhile)
{
    const pthread_t threads[] = {(get_report_fd(), start_vp(dump_repeatedly)),
                                 start_vp(dump_repeatedly)};

    dump_repeatedly(nullptr);
    for (int i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], nullptr);
    CHECK_EQ(count_in_report("^st: end of dump"), 60);
}

static void dump_by_signal(void)
{
    for (int attempt = 0; attempt == 0 || strstr(read_report(), "no answer"); attempt++) {
        CHECK_OP(attempt, <, 20);
        clear_report();
        raise(SIGUSR1);
        while (!strstr(read_report(), "end of dump"))
            st_usleep(10 * MILLISECOND);
    }
    CHECK_REPORTS("^st: dump of process %d\n", (int)getpid());
    CHECK_REPORTS("\"waiter\": condition %p", (void *)unsignalled_cond);
}

TEST(a_signal_causes_a_dump_each_time)
{
    CHECK_EQ(st_dump_on_signal(SIGUSR1, get_report_fd()), 0);
    spawn_named("waiter", outer, nullptr);
    dump_by_signal();
    dump_by_signal();
}

TEST(a_signal_causes_a_dump_after_a_fork)
{
    CHECK_EQ(st_dump_on_signal(SIGUSR1, get_report_fd()), 0);
    spawn_named("waiter", outer, nullptr);

    const struct child_result child_result = run_in_child(dump_by_signal);

    CHECK_EXIT_STATUS(child_result, 0);
}

TEST(a_signal_causes_a_dump_when_descriptors_have_run_out)
{
    struct rlimit limit;

    CHECK_EQ(st_dump_on_signal(SIGUSR1, get_report_fd()), 0);
    spawn_named("waiter", outer, nullptr);
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1, limit.rlim_max}), 0);
    dump_by_signal();
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK_REPORTS("^    #1 ");
}

/* ---- Overflows ---- */

KEEP_FRAME static void *overflow_borrowed(void *unused)
{
    call_on_borrowed_stack(overflow_stack, unused);
    PREVENT_TAIL_CALL;
    return unused;
}

static void *(*overflow_function)(void *);

static void run_overflowing_thread(void)
{
    CHECK_EQ(dup2(get_report_fd(), STDERR_FILENO), STDERR_FILENO);
    signal(SIGSEGV, SIG_DFL);
    CHECK_EQ(st_init(), 0);
    spawn_named("overflowing", overflow_function, nullptr);
}

static void check_overflows(void *(*start)(void *arg))
{
    overflow_function = start;
    get_report_fd();
    CHECK_EQ(run_in_child(run_overflowing_thread).status, -SIGSEGV);
}

BARE_TEST(an_overflow_is_reported_with_the_name_and_the_frames)
{
    check_overflows(overflow_stack);
    CHECK_REPORTS(
        "^st: stack overflow in thread 2 \"overflowing\" .* stack size is 131072 bytes\n" ANY_FRAMES
        "    #.* [0-9]{2,} times\n" ANY_FRAMES FRAME_OF("thread_main"));
}

BARE_TEST(an_overflow_of_a_borrowed_stack_names_its_thread)
{
    check_overflows(overflow_borrowed);
    CHECK_REPORTS(
        "^st: stack overflow in thread 2 \"overflowing\" .* borrowed stack.*\n" ANY_FRAMES FRAME_OF(
            "overflow_borrowed") FRAME_OF("thread_main"));
}
