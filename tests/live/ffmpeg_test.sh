# The live example with ffmpeg as publisher and player. Frame digests must match the source file.
. tests/test.sh

H264='-c:v libx264 -preset veryfast -bf 2 -sc_threshold 0'
HEVC='-c:v libx265 -preset ultrafast -x265-params log-level=none:open-gop=0:scenecut=0'
AV1='-c:v libaom-av1 -cpu-used 8 -usage realtime'
GOP_SIZE=10

run_ffmpeg() {
    ffmpeg -nostdin -nostats -v error -xerror -y "$@"
}

start_relay() {
    require_program ffmpeg ffmpeg
    start_server "$temp_dir/log" ${EMULATOR:-} "$BUILD/examples/live" -m 50 -l 99000 -t 99 127.0.0.1:0
    server=$pid url=http://$address/live/show.flv
}

# encode_clip NAME SIZE OPTION...: makes two seconds of NAME.flv, and decodes that to NAME.md5.
encode_clip() {
    name=$temp_dir/$1 size=$2
    shift 2
    run_ffmpeg -f lavfi -i "testsrc2=size=$size:rate=25" -f lavfi -i sine -t 2 -g $GOP_SIZE "$@" \
        "$name.flv" || return
    run_ffmpeg -i "$name.flv" -fps_mode passthrough -f framemd5 "$name.md5"
}

# list_digests NAME STREAM: one line for each frame.
list_digests() {
    sed -n "s/^$2,.* //p" "$temp_dir/$1.md5"
}

# Starts a player that decodes to played.md5, and waits until it has joined.
start_player() {
    start_background ffmpeg -nostdin -v level+trace -y -i "$url" -fps_mode passthrough \
        -noautoscale -f framemd5 "$temp_dir/played.md5" 2>"$temp_dir/player.log"
    player=$pid
    wait_until grep -q 'HTTP/1.1 200' "$temp_dir/player.log"
}

has_ended_count() {
    [ "$(grep -c 'show.flv: ended' "$temp_dir/log")" = "$1" ]
}

# publish_clips NAME...: publishes each, then drains the server. The player must exit cleanly.
publish_clips() {
    count=0
    for name; do
        run_ffmpeg -i "$temp_dir/$name.flv" -c copy -chunked_post "${chunked:-1}" -f flv "$url"
        wait_until has_ended_count $((count += 1))
    done
    kill "$server"
    wait "$server"
    wait "$player" || fail "the player failed: $(grep -v '\[trace\]' "$temp_dir/player.log" | tail)"
    # ffmpeg 9 logs this at the end of any FLV of unknown length.
    ! grep -v 'Error during demuxing: Input/output error' "$temp_dir/player.log" |
        grep -E '\[(warning|error|fatal)\]' || fail 'the player logged a warning or an error'
}

# check_played STREAM NAME...: the player decoded those files' frames, and no others.
check_played() {
    stream=$1
    shift
    for name; do list_digests "$name" "$stream"; done >"$temp_dir/expected"
    [ "$(wc -l <"$temp_dir/expected")" -ge 50 ] || fail "stream $stream has too few frames"
    list_digests played "$stream" | diff "$temp_dir/expected" - || fail "stream $stream differs"
}

# check_late_player NAME: while NAME.flv is looped, a late player decodes from a keyframe on.
check_late_player() {
    start_background ffmpeg -nostdin -v error -readrate 4 -stream_loop -1 -i "$temp_dir/$1.flv" -c copy \
        -f flv "http://$address/live/$1.flv"
    for _ in first late; do
        run_ffmpeg -analyzeduration 1 -fpsprobesize 0 -i "http://$address/live/$1.flv" -an \
            -fps_mode passthrough -frames:v 25 -f framemd5 "$temp_dir/played.md5"
    done
    first=$(list_digests "$1" 0 | grep -n "$(list_digests played 0 | head -n 1)" | cut -d: -f1)
    [ $((first % GOP_SIZE)) = 1 ] || fail "$1 began at frame '$first'"
    { list_digests "$1" 0 && list_digests "$1" 0; } |
        sed -n "$first,$((first + 24))p" >"$temp_dir/expected"
    list_digests played 0 | diff "$temp_dir/expected" - || fail "$1 differs"
    kill "$pid"
}

test_every_frame_is_decoded() {
    start_relay
    encode_clip show 160x120 $H264 -c:a aac
    start_player
    publish_clips show
    check_played 0 show
    check_played 1 show
}

test_an_audio_only_stream_is_decoded() {
    start_relay
    encode_clip show 16x16 -vn -c:a aac
    start_player
    publish_clips show
    check_played 0 show
}

test_a_publisher_reconnects_with_another_resolution() {
    start_relay
    encode_clip small 96x64 $H264 -c:a aac
    encode_clip large 160x120 $H264 -c:a aac
    start_player
    publish_clips small large
    check_played 0 small large
}

# Only ffmpeg 6.1 and later can mux HEVC and AV1 into FLV. relay_test covers them without it.
test_a_late_player_decodes_from_a_keyframe() {
    start_relay
    encode_clip h264 160x120 $H264 -c:a aac
    check_late_player h264
    if encode_clip hevc 160x120 $HEVC -an; then check_late_player hevc; fi
    if encode_clip av1 160x120 $AV1 -an; then check_late_player av1; fi
}

test_a_late_player_decodes_every_track() {
    start_relay
    tracks='-map 0 -map 0 -map 1 -map 1'
    encode_clip show 160x120 $tracks $H264 -g:v:1 7 -c:a aac -ar:a:1 48000 ||
        skip 'needs an ffmpeg that writes multitrack FLV'
    start_background ffmpeg -nostdin -v error -readrate 4 -stream_loop -1 -i "$temp_dir/show.flv" -map 0 \
        -c copy -f flv "$url"
    for _ in first late; do
        run_ffmpeg -analyzeduration 1000000 -i "$url" -map 0 -fps_mode passthrough -t 2 \
            -f framemd5 "$temp_dir/played.md5"
    done
    [ "$(grep -c '^#media_type' "$temp_dir/played.md5")" = 4 ] || fail 'expected 4 tracks'
    run_ffmpeg -i "$temp_dir/show.flv" -map 0:v -fps_mode passthrough -f framemd5 "$temp_dir/show.md5"
    { list_digests show 0 && list_digests show 1; } >"$temp_dir/expected"
    for stream in $(sed -n 's/^#media_type \(.*\): video/\1/p' "$temp_dir/played.md5"); do
        [ -n "$(list_digests played "$stream")" ] || fail "stream $stream has no frames"
        ! list_digests played "$stream" | grep -vFf "$temp_dir/expected" ||
            fail "stream $stream is corrupt"
    done
}

test_an_unchunked_post_is_relayed() {
    start_relay
    encode_clip show 160x120 $H264 -an
    start_player
    chunked=0
    publish_clips show
    check_played 0 show
}

run_suite "$@"
