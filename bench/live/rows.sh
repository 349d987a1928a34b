# shellcheck shell=sh
# The live example's rows. A figure is nanoseconds of the server's CPU for each millisecond that a
# player receives of a 1 Mbit/s stream: 5,000 players at 200 would saturate a core.

live=$BUILD/bench/live
nginx="$BUILD/bench/on_port sh bench/live/nginx.sh $live"

# add_relay_contenders TRACKS PLAYERS MERGE_MS NGINX_MESSAGES
add_relay_contenders() {
    load="$live/load http $1 $2 1"
    add_contender static "$(make_server_cpu_command "$BUILD/examples/live -m $3 127.0.0.1:0" "$load")"
    peer 'bare writes' - "$(make_server_cpu_command "$live/floor $3" "$load")"
    peer nginx-rtmp 'nginx, libnginx-mod-rtmp' \
        "$(make_server_cpu_command "$nginx $4" "$live/load rtmp $1 $2 1")"
    target static beats 2 nginx-rtmp
    show_ratio static 'bare writes'
}

# nginx corks by frame count, and nine frames are 360 ms. It flushes on each audio frame, so
# only a video-only stream gets the same delay from both.
row merged ns/ms 'Live relay, CPU per player: 5,000 players, writes merged for 350 ms'
add_relay_contenders video 5000 350 9
add_contender shared "$(make_server_cpu_command "$BUILD/bench/examples/live-shared 127.0.0.1:0" "$load")"
target shared beats 2 nginx-rtmp

row unmerged ns/ms 'Live relay, CPU per player: 500 players, with audio and no merging'
add_relay_contenders both 500 0 1
