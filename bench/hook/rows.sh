# shellcheck shell=sh
# libst-hook's rows: what a hook adds to a call, to a server and to a client library.

hook=$BUILD/bench/hook
[ -e "$hook/calls-static" ] || return 0

# add_overhead_row MODE CALLS DESCRIPTION
add_overhead_row() {
    row "$2-$1" ns "Overhead per call: $3"
    for kind in static shared; do
        add_contender $kind "$hook/calls-$kind $1 $2"
        target $kind under 15
    done
}

# compare_with_wrapper CALLS: compares the last row with an empty wrapper, the lower bound for a hook.
compare_with_wrapper() {
    peer 'empty wrapper' - "$hook/calls-static floor $1"
    show_ratio static 'empty wrapper'
}

add_overhead_row outside recv 'send and recv, with no VP'
add_overhead_row green recv 'send and recv on a ready socket'
compare_with_wrapper recv
add_overhead_row green read 'write and read on a ready socket'
add_overhead_row green readv 'writev and readv on a ready socket'
add_overhead_row green recvmsg 'sendmsg and recvmsg on a ready socket'
compare_with_wrapper recvmsg
add_overhead_row green poll 'poll on a ready socket'
add_overhead_row green select 'select on a ready socket'
add_overhead_row green epoll 'epoll_wait on a ready socket'
add_overhead_row green mutex 'locking and unlocking a pthread mutex'

# add_mutex_row KIND DESCRIPTION
add_mutex_row() {
    row "mutex-$1" ns "Added to an uncontended lock and unlock: $2"
    for kind in static shared; do
        add_contender $kind "$hook/locks-$kind mutex $1"
        target $kind under 3
    done
}

add_mutex_row single-threaded 'a process with one OS thread'
add_mutex_row multi-threaded 'a process with several OS threads'
add_mutex_row recursive 'a recursive mutex'

row cond-handoff ns 'A hand-off through pthread_cond_wait'
peer pthreads - "$hook/locks-static handoff pthreads"
for kind in static shared; do
    add_contender $kind "$hook/locks-$kind handoff green"
    target $kind beats 20 pthreads
done

# compare_with_native LOAD_ARGUMENTS
compare_with_native() {
    load="$BUILD/bench/core/echo_load $1"
    peer native - "$(make_server_cpu_command "$BUILD/examples/echo 127.0.0.1:0" "$load")"
    for kind in static shared; do
        add_contender $kind "$(make_server_cpu_command "$hook/echo-$kind" "$load")"
        target $kind within 1.35 native
    done
}

row echo-busy ns 'Hooked echo, CPU per request: 1,000 busy connections'
compare_with_native 'keep 1000 0 20000'
row echo-idle ns 'Hooked echo, CPU per request: 10 busy beside 10,000 idle'
compare_with_native 'keep 10 10000 10000'
row echo-reconnect ns 'Hooked echo, CPU per request: one request per connection'
compare_with_native 'reconnect 50 0 4000'

row hiredis ns 'hiredis, CPU per request: 1,000 blocking clients'
all_cores # the server needs one of its own
peer pthreads 'libhiredis-dev, redis-server' "$hook/redis_pthreads"
peer 'bare epoll' 'libhiredis-dev, redis-server' "$hook/redis_epoll bare"
peer 'hiredis on epoll' 'libhiredis-dev, redis-server' "$hook/redis_epoll hiredis"
for kind in static shared; do
    peer $kind 'libhiredis-dev, redis-server' "$hook/redis-$kind"
    target $kind beats 2 pthreads
done
show_ratio 'hiredis on epoll' pthreads
show_ratio 'bare epoll' pthreads
