/* Which descriptors a child of st_child_start() inherits when numbers are closed and reused. */
#include "../support.h"

#include <fcntl.h>
#include <st_net.h>
#include <stdio.h>
#include <sys/un.h>

static bool is_inherited(int fd)
{
    char command[64];

    snprintf(command, sizeof command, "test -e /proc/$$/fd/%d", fd);

    st_child_t child = st_child_start((const char *[]){"sh", "-c", command, nullptr}, nullptr,
                                      nullptr, nullptr, nullptr);

    CHECK(child);

    const int status = st_child_wait(child, TEST_TIMEOUT_US);

    CHECK_OP(status, >=, 0);
    CHECK_EQ(st_child_destroy(child), 0);
    return status == 0;
}

/* Closes `fd` without the library's knowledge, and reuses its number for `source`. */
static void replace_fd(int fd, int source)
{
    CHECK(fd >= 0 && source >= 0);
    CHECK_EQ(dup2(source, fd), fd);
}

static int open_private_file(void)
{
    st_netfd_t file = st_open("/dev/null", O_RDONLY, 0);

    CHECK(file);
    return st_netfd_fileno(file);
}

static int accept_unix_socket(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof address;
    const int listener = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);

    CHECK(listener >= 0 && client >= 0);
    CHECK_EQ(bind(listener, (struct sockaddr *)&address, sizeof(sa_family_t)), 0);
    CHECK_EQ(getsockname(listener, (struct sockaddr *)&address, &size), 0);
    CHECK_EQ(listen(listener, 1), 0);
    CHECK_EQ(connect(client, (struct sockaddr *)&address, size), 0);
    return st_netfd_fileno(
        st_accept(st_netfd_open_socket(listener), nullptr, nullptr, TEST_TIMEOUT_US));
}

TEST(standard_streams_from_st_open_are_inherited)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        const int original = dup(fd);

        CHECK_EQ(close(fd), 0);

        const int reopened = open_private_file();
        const bool was_inherited = is_inherited(fd);

        replace_fd(fd, original);
        CHECK_EQ(reopened, fd);
        CHECK(was_inherited);
    }
}

TEST(an_unrelated_descriptor_with_the_number_of_a_private_one_is_inherited)
{
    struct sockaddr_in address;
    const int private_fds[] = {open_private_file(), st_netfd_fileno(open_tcp_pair().local),
                               accept_unix_socket()};
    const int unrelated_fds[] = {
        open("/dev/null", O_RDONLY),
        open("/dev/zero", O_RDONLY | O_NONBLOCK),
        st_netfd_fileno(open_socket(SOCK_STREAM)),
        st_netfd_fileno(open_bound_socket(SOCK_STREAM, &address)),
        st_netfd_fileno(open_tcp_pair().peer),
        st_netfd_fileno(open_unix_pair(SOCK_STREAM).local),
    };

    for (int i = 0; i < COUNT(private_fds); i++) {
        CHECK(!is_inherited(private_fds[i]));
        for (int j = 0; j < COUNT(unrelated_fds); j++) {
            replace_fd(private_fds[i], unrelated_fds[j]);
            CHECK(is_inherited(private_fds[i]));
        }
    }
}

TEST(a_descriptor_stays_private_after_st_destroy_until_it_is_closed)
{
    st_netfd_t file = st_open("/dev/null", O_RDONLY, 0);
    const int fd = st_netfd_fileno(file);

    st_destroy();
    CHECK_EQ(st_init(), 0);
    CHECK(!is_inherited(fd));
    replace_fd(fd, open("/dev/zero", O_RDONLY));
    CHECK(is_inherited(fd));
    st_netfd_free(file);
}

static void *wrap_on_new_vp(void *fd)
{
    CHECK_EQ(st_init(), 0);

    st_netfd_t connection = st_netfd_open_socket((int)(intptr_t)fd);

    CHECK(!is_inherited(st_netfd_fileno(connection)));
    return encode_result(st_netfd_close(connection));
}

TEST(an_accepted_socket_stays_private_while_it_moves_to_another_vp)
{
    const struct pair pair = open_tcp_pair();
    const int fd = st_netfd_fileno(pair.local);

    st_netfd_free(pair.local);
    CHECK(!is_inherited(fd));
    CHECK_EQ(run_on_os_thread(wrap_on_new_vp, AS_POINTER(fd)), 0);
}

TEST(an_accepted_socket_stays_private_after_a_reset)
{
    const struct pair pair = open_tcp_pair();
    const struct linger linger = {.l_onoff = 1};

    CHECK_EQ(setsockopt(st_netfd_fileno(pair.peer), SOL_SOCKET, SO_LINGER, &linger, sizeof linger),
             0);
    CHECK_EQ(st_netfd_close(pair.peer), 0);
    CHECK_EQ(read_byte(pair.local), -ECONNRESET);
    CHECK(!is_inherited(st_netfd_fileno(pair.local)));
}

TEST(accept_truncates_the_peer_address_and_reports_its_full_size)
{
    struct sockaddr_in address, peer = {};
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address);
    int size = sizeof peer.sin_family;

    connect_to(&address);
    CHECK(st_accept(listener, (struct sockaddr *)&peer, &size, TEST_TIMEOUT_US));
    CHECK_EQ(size, sizeof peer);
    CHECK(peer.sin_family == AF_INET && peer.sin_port == 0);
}
