# shellcheck shell=sh
# Tail latency at a fixed request rate, and timer error on a busy core, versus libuv and Go.

latency=$BUILD/bench/latency

show_libuv_and_go() {
    for peer_label in libuv Go; do
        show_ratio static $peer_label
        show_ratio shared $peer_label
    done
}

for permille in 990 999; do
    percentile=p$(echo $permille | sed 's/0$//; s/999/99.9/')

    row "echo-$percentile" us "Echo at 50,000 requests per second, 1,000 connections: $percentile latency"
    all_cores
    load_arguments="1000 50000 $permille"
    add_contender static "$latency/paced '$BUILD/examples/echo 127.0.0.1:0' $load_arguments"
    add_contender shared "$latency/paced '$BUILD/bench/examples/echo-shared 127.0.0.1:0' $load_arguments"
    peer libuv libuv1-dev "$latency/paced $BUILD/bench/core/echo_uv $load_arguments"
    peer Go golang-go "$latency/paced $BUILD/bench/core/echo_go $load_arguments"
    show_libuv_and_go

    row "timers-$percentile" us "1,000 timers beside 100 busy sockets: $percentile error"
    add_contender static "$latency/timers-static $permille"
    add_contender shared "$latency/timers-shared $permille"
    peer libuv libuv1-dev "$latency/timers_uv $permille"
    peer Go golang-go "$latency/timers_go $permille"
    [ $permille != 990 ] || target static beats 1 libuv
    show_libuv_and_go
done
