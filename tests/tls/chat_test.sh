# The chat example, with openssl s_client for its clients.
. tests/test.sh

certificate_directory=$BUILD/tests/tls/certificates

# start_chat ARGUMENT...: its certificate and key are in $temp_dir/pem, and its log is $temp_dir/log.
start_chat() {
    [ -e "$BUILD/libst-tls.a" ] || skip 'needs libssl-dev'
    require_program openssl openssl
    cp "$certificate_directory/both.pem" "$temp_dir/pem"
    start_server "$temp_dir/log" ${EMULATOR:-} "$BUILD/examples/chat" -c "$temp_dir/pem" "$@"
    server=$pid
}

# wait_for_line PATTERN NAME: waits for a match in a client's output or the log.
wait_for_line() {
    wait_until grep -Eq -- "$1" "$temp_dir/$2"
}

# start_client NAME: starts a client, and sets $pid. It sends what is written to $temp_dir/NAME.in.
start_client() {
    case $address in
    /*) transport_option=-unix ;;
    *) transport_option=-connect ;;
    esac
    mkfifo "$temp_dir/$1.in"
    : >"$temp_dir/$1"
    openssl s_client -quiet $transport_option "$address" -CAfile "$certificate_directory/ca.crt" -verify_return_error \
        <>"$temp_dir/$1.in" >"$temp_dir/$1" 2>"$temp_dir/$1.log" &
    pid=$!
    started="$started $pid"
    wait_for_line '^welcome$' "$1"
}

# Eight clients are all on one VP in one run of 128.
test_every_line_reaches_all_the_others_in_order() {
    start_chat 127.0.0.1:0
    names='a b c d e f g h' clients=
    for name in $names; do
        start_client $name
        clients="$clients $pid"
    done
    for name in $names; do
        seq -f "$name %g" 100 >"$temp_dir/$name.in"
    done
    for name in $names; do
        for other in $names; do
            [ $other = $name ] || wait_for_line "^$other 100\$" $name
        done
    done
    kill -TERM "$server"
    for process in $server $clients; do
        wait "$process" || fail "a process ended with status $?: $(cat "$temp_dir"/*log)"
    done
    for name in $names; do
        for other in $names; do
            [ $other = $name ] || seq -f "$other %g" 100
        done >"$temp_dir/expected"
        sed 1d "$temp_dir/$name" | sort -s -k 1,1 | cmp - "$temp_dir/expected"
    done
    ! grep -v '^listening' "$temp_dir/log" || fail 'the server logged an error'
}

# A Unix socket holds far less than these lines do.
test_a_stalled_client_delays_no_other_client() {
    start_chat -t 600 -d 0 "$temp_dir/socket"
    start_client stalled
    kill -STOP "$pid"
    start_client sender
    start_client receiver
    seq -f '%500g' 1000 >"$temp_dir/sender.in"
    wait_for_line ' 1000$' receiver
    kill -TERM "$server"
    wait "$server"
    expect_line 'dropping client 1: Operation cancell?ed' "$temp_dir/log"
}

test_a_line_that_is_too_long_ends_only_its_client() {
    start_chat 127.0.0.1:0
    start_client receiver
    start_client sender
    start_client oversized
    seq -f '%600g' 1 >"$temp_dir/oversized.in"
    wait_for_line 'cannot read a line from client 3' log
    echo hello >"$temp_dir/sender.in"
    wait_for_line '^hello$' receiver
    printf 'welcome\nhello\n' | cmp - "$temp_dir/receiver"
}

test_sighup_loads_a_valid_certificate_and_rejects_an_invalid_one() {
    start_chat 127.0.0.1:0
    start_client first
    echo invalid >"$temp_dir/pem"
    kill -HUP "$server"
    wait_for_line "keeping the old certificate: .*$temp_dir/pem" log
    start_client second
    expect_line 'CN ?= ?server$' "$temp_dir/second.log"
    cat "$certificate_directory/renewed.crt" "$certificate_directory/renewed.key" >"$temp_dir/pem"
    kill -HUP "$server"
    wait_for_line reloaded log
    start_client third
    expect_line 'CN ?= ?renewed$' "$temp_dir/third.log"
    echo hello >"$temp_dir/third.in"
    wait_for_line '^hello$' first
}

run_suite "$@"
