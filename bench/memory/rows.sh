# shellcheck shell=sh
# Stack memory, as RSS plus page tables. Page counts are deterministic, so each row has one round.

memory=$BUILD/bench/memory

row parked bytes 'Memory of a thread that used 50 KB of stack, after 5 s parked'
rounds 1
add_contender static "$memory/stacks-static parked 10000"
peer 'ST 1.9' libst-dev "$memory/stacks-st parked 10000"
peer Go golang-go "$memory/stacks_go parked 10000"
target static under 9000
show_ratio static 'ST 1.9'
show_ratio static Go

# ST 1.9 cannot create a million threads under the default vm.max_map_count.
row survivors bytes 'Memory of each of 1,000 survivors of a million threads'
rounds 1
add_contender static "$memory/stacks-static survivors 1000000"
peer Go golang-go "$memory/stacks_go survivors 1000000"
target static under $((100 * 1024))
show_ratio static Go

# shellcheck disable=SC3045 # dash, bash and BusyBox all have ulimit -l
if [ "$(id -u)" = 0 ] || [ "$(ulimit -l)" = unlimited ]; then
    row locked bytes 'Memory of a thread with a 128 KiB stack, under mlockall'
    rounds 1
    add_contender static "$memory/stacks-static locked 1100"
    peer 'ST 1.9' libst-dev "$memory/stacks-st locked 1100"
    target static under $((128 * 1024 + $(getconf PAGESIZE)))
    show_ratio static 'ST 1.9'
fi
