# shellcheck shell=sh
# Flow's rows: channels and groups versus Go, generators versus Boost, offloading versus libuv.

flow=$BUILD/bench/flow

# compare_flow ARGUMENTS PEER [beats|within FACTOR]: adds both libraries, with an optional target.
compare_flow() {
    for kind in static shared; do
        add_contender $kind "$flow/flow-$kind $1"
        if [ $# -gt 2 ]; then target $kind "$3" "$4" "$2"; else show_ratio $kind "$2"; fi
    done
}

# compare_flow_with_go ARGUMENTS [FACTOR]
compare_flow_with_go() {
    peer Go golang-go "$flow/flow_go $1"
    compare_flow "$1" Go ${2:+beats "$2"}
}

# compare_flow_with_libuv IN_FLIGHT FACTOR
compare_flow_with_libuv() {
    peer libuv libuv1-dev "$flow/offload_uv $1"
    compare_flow "offload $1" libuv beats "$2"
}

row channel-2 ns 'Channel hand-off, ring of 2'
compare_flow_with_go 'ring 2' 5
row channel-1000 ns 'Channel hand-off, ring of 1,000'
compare_flow_with_go 'ring 1000' 5

row group-1 ns 'Spawn and wait, a new group for each task'
compare_flow_with_go 'group 1' 5
row group-100 ns 'Spawn and wait, groups of 100'
compare_flow_with_go 'group 100' 5
row group-10000 ns 'Spawn and wait, groups of 10,000'
compare_flow_with_go 'group 10000'

row select ns 'Select over four channels, unbuffered'
compare_flow_with_go select 3
row select-100 ns 'Select over four channels, buffers of 100'
compare_flow_with_go 'select 100' 3

row generator ns 'Resume and yield'
peer Boost.Context libboost-context-dev "$flow/generator_boost"
compare_flow generator Boost.Context within 1.5

row across-1024 ns 'A message between two cores, buffer of 1,024'
all_cores
compare_flow_with_go 'across 1024' 2
row across-64 ns 'A message between two cores, buffer of 64'
all_cores
compare_flow_with_go 'across 64' 2
row across-0 ns 'A message between two cores, unbuffered'
all_cores
compare_flow_with_go across

row offload-1000 ns 'Offload, 1,000 in flight'
all_cores
compare_flow_with_libuv 1000 2
row offload-1 ns 'Offload, one at a time'
all_cores
compare_flow_with_libuv 1 1
row offload-1000-one-core ns 'Offload, 1,000 in flight, on one core'
compare_flow_with_libuv 1000 1
row offload-1-one-core ns 'Offload, one at a time, on one core'
compare_flow_with_libuv 1 1
