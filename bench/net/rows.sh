# shellcheck shell=sh
# Net's rows: streams, datagram batches and cached reads, versus one system call per operation.

net=$BUILD/bench/net

# add_lines_row DEPTH SIZE ROUNDS
add_lines_row() {
    row "lines-$1x$2" ns "Lines of $2 bytes, CPU per request: $1 in flight"
    load="$net/lines_load-static 100 $1 $2 $3"
    peer 'st_read and st_write' - "$(make_server_cpu_command "$net/lines-static plain $2" "$load")"
    for kind in static shared; do
        add_contender $kind "$(make_server_cpu_command "$net/lines-$kind stream $2" "$load")"
        [ "$1" != 16 ] || target $kind beats 5 'st_read and st_write'
    done
    [ "$1" = 16 ] || show_ratio static 'st_read and st_write'

    # Bare epoll does not scan for newlines. It is a valid baseline if a batch fits its buffer.
    [ "$2" = 64 ] || return 0
    peer 'bare epoll' - "$(make_server_cpu_command "$BUILD/bench/core/echo_epoll" "$load")"
    show_ratio static 'bare epoll'
}

add_lines_row 16 64 50
add_lines_row 16 700 30
add_lines_row 1 64 200

# add_datagram_row RECEIVER send|both COUNT SIZE TITLE
add_datagram_row() {
    row "udp-$2-$3x$4" ns "$5: $4 bytes, in batches of $3"
    peer sendto - "$net/datagrams-static sendto recv $2 $3 $4"
    peer sendmmsg - "$net/datagrams-static sendmmsg recv $2 $3 $4"
    for kind in static shared; do
        add_contender $kind "$net/datagrams-$kind batch $1 $2 $3 $4"
        target $kind beats 4 sendto
    done
    show_ratio static sendmmsg
}

add_datagram_row recv send 48 1200 'Send a datagram to a plain socket'
add_datagram_row recv send 10 1200 'Send a datagram to a plain socket'
add_datagram_row batch both 48 1200 'Send and receive a datagram'
add_datagram_row batch both 64 172 'Send and receive a datagram'

# add_burst_row PEER_COUNT BURST_COUNT equal|mixed TITLE
add_burst_row() {
    row "sendto-$1x$2-$3" ns "st_sendto with ST_UDP_COALESCE=1: $4"
    peer 'ST 1.9' libst-dev "$net/bursts-st-static $1 $2 $3"
    peer 'coalescing off' - "env ST_UDP_COALESCE=0 $net/bursts-static $1 $2 $3"
    add_contender static "env ST_UDP_COALESCE=1 $net/bursts-static $1 $2 $3"
    show_ratio static 'coalescing off'
}

for count in 48 16; do
    add_burst_row 16 $count equal "bursts of $count to each of 16 peers"
    target static beats 3.5 'ST 1.9'
done
add_burst_row 16 4 equal 'bursts of 4 to each of 16 peers'
target static beats 2 'ST 1.9'
add_burst_row 16 6 mixed 'a frame of 5 packets and an audio packet to each of 16 peers'
show_ratio static 'ST 1.9'
add_burst_row 16 1 equal 'one datagram to each of 16 peers'
target static within 1.05 'ST 1.9'
add_burst_row 1 1 equal 'one datagram for each poll'
target static within 1.05 'ST 1.9'

# Whether libuv's thread pool is faster on one core or on all depends on the reads in flight.
for reads in 1 64; do
    for cores in one all; do
        row "file-read-$reads-$cores" ns "Read 4 KiB of a cached file; libuv has $reads in flight; cores: $cores"
        [ $cores = one ] || all_cores
        peer libuv libuv1-dev "$net/file_read_uv $reads"
        peer pread - "$net/file_read-static libc"
        for kind in static shared; do
            add_contender $kind "$net/file_read-$kind st"
            target $kind beats 5 libuv
        done
        show_ratio static pread
    done
done
