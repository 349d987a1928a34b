/* Helpers shared by the examples: argument parsing, server startup and graceful shutdown. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <err.h>
#include <getopt.h>
#include <signal.h>
#include <st_net.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SECOND ((st_utime_t)1000000)
#define DEFAULT_ADDRESS "127.0.0.1:7000"

constexpr int EXIT_USAGE = 2;

/* Wraps getopt(). Prints `usage` and exits on -h, --help or an unknown option. */
static inline int get_next_option(int argc, char **argv, const char *short_options,
                                  const char *usage)
{
    static const struct option long_options[] = {{"help", no_argument, nullptr, 'h'}, {}};
    const int option = getopt_long(argc, argv, short_options, long_options, nullptr);

    if (option == 'h' || option == '?') {
        fputs(usage, option == 'h' ? stdout : stderr);
        exit(option == 'h' ? EXIT_SUCCESS : EXIT_USAGE);
    }
    return option;
}

/* Parses `text`, the value of option `name`. Exits unless it is an integer from `min` to `max`. */
static inline int parse_number(const char *name, const char *text, int min, int max)
{
    char *end;
    const long number = strtol(text, &end, 10);

    if (end == text || *end != '\0' || number < min || number > max)
        errx(EXIT_USAGE, "%s must be a number from %d to %d, not '%s'", name, min, max, text);
    return (int)number;
}

/* Returns the optional HOST:PORT argument after the options, or DEFAULT_ADDRESS. */
static inline const char *get_address_argument(int argc, char **argv)
{
    if (optind + 1 < argc)
        errx(EXIT_USAGE, "unexpected argument '%s'", argv[optind + 1]);
    return optind < argc ? argv[optind] : DEFAULT_ADDRESS;
}

static inline st_signals_t catch_signals(const int *signal_numbers, int count)
{
    st_signals_t signals = st_signals_new(signal_numbers, count);

    if (!signals)
        err(EXIT_FAILURE, "cannot catch signals");
    return signals;
}

static inline st_signals_t catch_stop_signals(void)
{
    return catch_signals((const int[]){SIGTERM, SIGINT}, 2);
}

/* drain_server() restores each signal's previous action, so SIGHUP is ignored first. */
static inline st_signals_t catch_stop_and_reload_signals(void)
{
    signal(SIGHUP, SIG_IGN);
    return catch_signals((const int[]){SIGTERM, SIGINT, SIGHUP}, 3);
}

/* Returns a socket that listens on `address`, and prints the bound address. */
static inline st_netfd_t listen_on(const char *address, int flags)
{
    st_netfd_t listener = st_listen(address, flags, ST_UTIME_NO_TIMEOUT);
    char local[ST_ADDRESS_TEXT_SIZE];

    if (!listener || !st_local_address(listener, local))
        errx(EXIT_FAILURE, "cannot listen on %s: %s", address, st_error_text());
    printf("listening on %s\n", local);
    fflush(stdout);
    return listener;
}

/* The `on_error` callback of a server. */
static inline void log_accept_error(int error, void *)
{
    warnx("cannot accept: %s", strerror(error));
}

/* Gives open connections `drain_time` to finish. A second signal terminates the process. */
static inline void drain_server(st_server_t server, st_signals_t signals, st_utime_t drain_time)
{
    st_signals_destroy(signals);

    const int aborted_count = st_server_stop(server, drain_time);
    if (aborted_count > 0)
        warnx("connections aborted: %d", aborted_count);
}

/* Waits for SIGTERM or SIGINT, and then drains the server. */
static inline void stop_on_signal(st_server_t server, st_signals_t signals, st_utime_t drain_time)
{
    if (!server || st_signals_wait(signals, ST_UTIME_NO_TIMEOUT) < 0)
        errx(EXIT_FAILURE, "cannot serve: %s", st_error_text());
    drain_server(server, signals, drain_time);
}

#endif
