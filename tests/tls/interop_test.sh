# The proxy's TLS, and so the library's, against openssl s_client and s_server.
. tests/test.sh

certificate_directory=$BUILD/tests/tls/certificates
proxy="${EMULATOR:-} $BUILD/examples/proxy"

require_tls() {
    [ -e "$BUILD/libst-tls.a" ] || skip 'needs libssl-dev'
    require_program openssl openssl
}

get_certificate_options() {
    echo "--cert $certificate_directory/$1.crt --key $certificate_directory/$1.key"
}

# start_proxy OPTION...: starts the proxy in front of an echo server. Its log is $temp_dir/log.
start_proxy() {
    require_tls
    start_server "$temp_dir/echo.log" ${EMULATOR:-} "$BUILD/examples/echo" 127.0.0.1:0
    start_server "$temp_dir/log" $proxy --to "$address" "$@" 127.0.0.1:0
}

# start_s_server NAME OPTION...: starts a server that reverses each line, and sets $upstream_port.
start_s_server() {
    require_tls
    name=$1
    shift
    start_background stdbuf -oL openssl s_server -accept 127.0.0.1:0 -rev -cert "$certificate_directory/$name.crt" \
        -key "$certificate_directory/$name.key" "$@" >"$temp_dir/$name.log" 2>&1
    wait_until grep -q '^ACCEPT ' "$temp_dir/$name.log"
    upstream_port=$(sed -n 's/^ACCEPT .*://p' "$temp_dir/$name.log")
}

# start_s_client OPTION...: starts s_client. It reads descriptor 3, and writes $temp_dir/out.
start_s_client() {
    rm -f "$temp_dir/in"
    mkfifo "$temp_dir/in"
    : >"$temp_dir/out"
    exec 3<>"$temp_dir/in"
    openssl s_client -connect "$address" -CAfile "$certificate_directory/ca.crt" -verify_return_error "$@" \
        <"$temp_dir/in" >"$temp_dir/out" 2>&1 3>&- &
    client=$!
    started="$started $client"
}

# wait_for_line PATTERN [FILE]
wait_for_line() {
    wait_until grep -Eaq -- "$1" "${2:-$temp_dir/out}"
}

# send_and_expect LINE [REPLY]
send_and_expect() {
    echo "$1" >&3
    wait_for_line "^${2:-$1}\$"
}

close_s_client() {
    exec 3>&-
    wait "$client"
}

# expect_usage_error PATTERN ARGUMENT...
expect_usage_error() {
    pattern=$1
    shift
    ! $proxy "$@" 127.0.0.1:0 >"$temp_dir/out" 2>&1 || fail "the proxy accepted: $*"
    expect_line "$pattern" "$temp_dir/out"
}

test_s_client_is_served_by_name_and_protocol() {
    start_proxy $(get_certificate_options server) $(get_certificate_options www) $(get_certificate_options wildcard) --alpn h2,http/1.1 -j 2
    for version in -tls1_2 -tls1_3; do
        start_s_client $version -servername WWW.example.test -verify_hostname www.example.test \
            -alpn http/1.1,h2
        send_and_expect hello
        close_s_client
        expect_line '^subject=CN ?= ?www$' "$temp_dir/out"
        expect_line '^ALPN protocol: h2$' "$temp_dir/out"
    done
    start_s_client -noservername -verify_ip 127.0.0.1
    send_and_expect hello
}

test_s_client_can_update_keys_but_not_renegotiate() {
    start_proxy $(get_certificate_options server)
    start_s_client -tls1_3
    send_and_expect before
    echo K >&3
    wait_for_line KEYUPDATE
    send_and_expect after
    close_s_client
    start_s_client -tls1_2
    send_and_expect before
    echo R >&3
    wait_for_line 'no renegotiation'
}

test_s_client_presents_a_certificate_and_resumes() {
    start_proxy $(get_certificate_options server) --ca "$certificate_directory/ca.crt"
    for version in -tls1_2 -tls1_3; do
        start_s_client $version -cert "$certificate_directory/client.crt" -key "$certificate_directory/client.key" -sess_out "$temp_dir/session"
        send_and_expect first
        close_s_client
        start_s_client $version -sess_in "$temp_dir/session"
        send_and_expect second
        close_s_client
        expect_line '^Reused' "$temp_dir/out"
    done
    start_s_client -cert "$certificate_directory/untrusted-client.crt" -key "$certificate_directory/untrusted-client.key"
    wait_for_line 'alert unknown ca'
    wait_for_line 'certificate verification failed: unable to get local issuer' "$temp_dir/log"
}

test_sighup_replaces_a_certificate_and_keeps_connections() {
    require_tls
    cp "$certificate_directory/both.pem" "$temp_dir/pem"
    start_proxy --cert "$temp_dir/pem" -j 2
    start_s_client
    send_and_expect before
    echo invalid >"$temp_dir/pem"
    kill -HUP "$pid"
    wait_for_line 'keeping the old files' "$temp_dir/log"
    cat "$certificate_directory/renewed.crt" "$certificate_directory/renewed.key" >"$temp_dir/pem"
    kill -HUP "$pid"
    wait_for_line reloaded "$temp_dir/log"
    send_and_expect after
    close_s_client
    start_s_client
    send_and_expect hello
    expect_line '^subject=CN ?= ?renewed$' "$temp_dir/out"
}

test_a_drain_does_not_wait_for_a_handshake_that_has_not_begun() {
    require_program bash bash
    start_proxy $(get_certificate_options server) -d 600
    server=$pid
    start_background bash -c "exec 3<>/dev/tcp/127.0.0.1/$port && echo in && cat <&3 && echo out" \
        >"$temp_dir/out"
    wait_for_line '^in$'
    kill "$server"
    wait_for_line '^out$'
    wait "$server"
}

test_s_server_is_reached_with_a_name_and_a_certificate() {
    for version in -tls1_2 -tls1_3; do
        rm -f "$temp_dir/log" "$temp_dir/server.log"
        start_s_server server $version -Verify 1 -verify_return_error -CAfile "$certificate_directory/ca.crt" \
            -servername www.example.test -cert2 "$certificate_directory/www.crt" -key2 "$certificate_directory/www.key"
        start_server "$temp_dir/log" $proxy $(get_certificate_options server) --to "127.0.0.1:$upstream_port" \
            --to-name WWW.Example.Test. --to-ca "$certificate_directory/ca.crt" --to-cert "$certificate_directory/client.crt" \
            --to-key "$certificate_directory/client.key" 127.0.0.1:0
        start_s_client
        send_and_expect hello olleh
        close_s_client
    done
}

test_the_upstream_is_offered_the_protocol_negotiated_with_the_client() {
    start_s_server server -alpn one,two
    start_server "$temp_dir/proxy" $proxy $(get_certificate_options server) --alpn 'one, two' --to "127.0.0.1:$upstream_port" \
        --to-ca "$certificate_directory/ca.crt" 127.0.0.1:0
    for protocol in two one; do
        start_s_client -alpn $protocol
        send_and_expect hello olleh
        close_s_client
        wait_for_line "advertised by the client: $protocol\$" "$temp_dir/server.log"
    done
    start_s_client
    send_and_expect hello olleh
}

test_s_server_with_a_bad_certificate_is_refused() {
    for case in 'expired:has expired' self-signed:self-signed 'www:IP address mismatch'; do
        start_s_server "${case%:*}"
        log=$temp_dir/${case%:*}.proxy
        start_server "$log" $proxy $(get_certificate_options server) --to "127.0.0.1:$upstream_port" --to-ca "$certificate_directory/ca.crt" \
            127.0.0.1:0
        start_s_client
        wait_for_line "cannot reach .*certificate verification failed: .*${case#*:}" "$log"
    done
}

test_invalid_arguments_are_rejected_with_a_message() {
    $proxy --help >"$temp_dir/out"
    expect_line '^usage: proxy --to' "$temp_dir/out"
    expect_usage_error 'with --to HOST:PORT'
    for target in localhost ::1 '[::1]' 1:2::3 127.0.0.1:0; do
        expect_usage_error 'with --to HOST:PORT' --to "$target"
    done
    expect_usage_error '--to-name: .*space' --to :1 --to-name 'a b'
    expect_usage_error 'with --to-name NAME' --to "$temp_dir/socket" --to-tls
    expect_usage_error '--to: .*port' --to 127.0.0.1:65536
    expect_usage_error '-j must be a number' --to :1 -j 0
    expect_usage_error 'must follow its --cert' --to :1 --key x
    require_tls
    expect_usage_error 'absent: No such file' --to :1 --cert "$temp_dir/absent"
    expect_usage_error 'needs a certificate' --to :1 --ca "$temp_dir/absent"
}

test_without_openssl_the_proxy_says_what_is_missing() {
    proxy="${EMULATOR:-} $BUILD/tests/tls/proxy_without_tls"
    expect_usage_error 'built without TLS: install .*libssl-dev' --to :1 --to-tls
}

run_suite "$@"
