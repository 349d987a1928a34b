# shellcheck shell=sh
# The core's rows: scheduling versus ST 1.9 and Boost.Fiber, and echo versus event loops and Go.

core=$BUILD/bench/core

# compare_with_st ARGUMENTS FACTOR [SHARED_FACTOR]: compares static with static, shared with shared.
compare_with_st() {
    for kind in static shared; do
        add_contender $kind "$core/threads-$kind $1"
        peer "ST 1.9 $kind" libst-dev "$core/threads-st-$kind $1"
    done
    target static beats "$2" 'ST 1.9 static'
    target shared beats "${3:-$2}" 'ST 1.9 shared'
}

# compare_with_boost THREADS FACTOR
compare_with_boost() {
    peer Boost.Fiber libboost-fiber-dev "$core/yield_boost $1"
    for kind in static shared; do
        add_contender $kind "$core/yield-$kind $1"
        target $kind beats "$2" Boost.Fiber
    done
}

for threads in 2 10 100 1,000 10,000; do
    count=$(echo $threads | tr -d ,)
    row "ring-$count" ns "Hand-off, ring of $threads"
    compare_with_st "ring $count" "$([ "$count" -le 1000 ] && echo 2.2 || echo 2)" 1.5
done

row timed-2 ns 'Hand-off with a timeout, ring of 2'
compare_with_st 'timed-ring 2' 1
row timed-10000 ns 'Hand-off with a timeout, ring of 10,000'
compare_with_st 'timed-ring 10000' 4

row join-1 ns 'Create and join, one at a time'
compare_with_st 'join 1' 4
row join-10000 ns 'Create and join, 10,000 at a time'
compare_with_st 'join 10000' 3
row first-20000 ns 'First creation and run, 20,000 threads'
compare_with_st 'first 20000' 1

for count in 3 40 400; do
    row "poll-$count" ns "A blocking st_poll of $count descriptors"
    compare_with_st "poll $count" 1
done

row sleepers wake-ups '1,000 threads that sleep 350 ms on their own phase: wake-ups per second'
add_contender static "$core/players-static wakeups 1000 default"
peer 'precise timers' - "$core/players-static wakeups 1000 precise"
target static under 60
show_ratio static 'precise timers'

row srs-pattern 'us' "SRS's pattern of sleeps and vectored writes, 1,000 players: CPU per second"
add_contender static "$core/players-static cpu 1000 default"
add_contender shared "$core/players-shared cpu 1000 default"
peer 'precise timers' - "$core/players-static cpu 1000 precise"
target static within 0.6 'precise timers'
target shared within 0.6 'precise timers'

row yield-2 ns 'Yield, 2 threads'
compare_with_boost 2 4
row yield-10000 ns 'Yield, 10,000 threads'
compare_with_boost 10000 2

row memory-million bytes 'Memory of a parked thread, among a million'
rounds 1 # the page count is deterministic
for kind in static shared; do
    add_contender $kind "$core/threads-$kind memory 1000000"
    target $kind under 4700
done

# compare_with_epoll LOAD_ARGUMENTS FACTOR: measures the echo example's CPU per request. Sets $load.
compare_with_epoll() {
    load="$core/echo_load $1"
    peer 'bare epoll' - "$(make_server_cpu_command "$core/echo_epoll" "$load")"
    add_contender static "$(make_server_cpu_command "$BUILD/examples/echo 127.0.0.1:0" "$load")"
    add_contender shared "$(make_server_cpu_command "$BUILD/bench/examples/echo-shared 127.0.0.1:0" "$load")"
    target static within "$2" 'bare epoll'
    target shared within "$2" 'bare epoll'
}

row echo-busy ns 'Echo, CPU per request: 1,000 busy connections'
compare_with_epoll 'keep 1000 0 20000' 1.05
peer libuv libuv1-dev "$(make_server_cpu_command "$core/echo_uv" "$load")"
peer Go golang-go "$(make_server_cpu_command "$core/echo_go" "$load")"
for kind in static shared; do
    target $kind beats 1 libuv
    target $kind beats 1.6 Go
done

row echo-idle ns 'Echo, CPU per request: 10 busy beside 10,000 idle'
compare_with_epoll 'keep 10 10000 10000' 1.15

row echo-reconnect ns 'Echo, CPU per request: one request per connection'
compare_with_epoll 'reconnect 50 0 4000' 1.15
