# Interoperability with real clients: the hello example, and the test site of fixture.h.
. tests/test.sh

hello=$BUILD/examples/hello

start_test_site() {
    seq 300000 >"$temp_dir/page"
    start_server "$temp_dir/log" env PAGE="$temp_dir/page" ${EMULATOR:-} "$BUILD/tests/http/server" until_killed
}

run_curl() {
    curl -q -sS --noproxy '*' --max-time 30 "$@"
}

# expect_output TEXT CURL_ARGUMENT...
expect_output() {
    expected=$1
    shift
    [ "$(run_curl "$@")" = "$expected" ] || fail "curl $* printed '$(run_curl "$@")', expected '$expected'"
}

# expect_page CURL_ARGUMENT...
expect_page() {
    run_curl "$@" | cmp - "$temp_dir/page"
}

# check_site URL CURL_ARGUMENT...: checks the test site at URL, direct or proxied.
check_site() {
    url=$1
    shift
    expect_output hello1hello0 "$@" -w '%{num_connects}' "$url/" "$url/"
    expect_page "$@" "$url/file"
    expect_page "$@" --data-binary "@$temp_dir/page" "$url/whole"
    expect_page "$@" -T - "$url/whole" <"$temp_dir/page"
    expect_output abc "$@" -d abc "$url/echo"
    expect_output abc "$@" --http1.0 -d abc "$url/echo"
    expect_output '1988895 0' "$@" -I -o /dev/null -w '%header{content-length} %{size_download}' "$url/file"

    head -c 1000 "$temp_dir/page" >"$temp_dir/resumed"
    run_curl "$@" -C - -o "$temp_dir/resumed" --etag-save "$temp_dir/tag" "$url/file"
    cmp "$temp_dir/resumed" "$temp_dir/page"
    expect_output 304 "$@" --etag-compare "$temp_dir/tag" -w '%{http_code}' "$url/file"
}

test_the_hello_example_serves_its_routes_and_drains() {
    require_program curl curl
    ${EMULATOR:-} "$hello" --help | grep -q '^usage: hello .*HOST:PORT'
    start_server "$temp_dir/log" ${EMULATOR:-} "$hello" -j 2 127.0.0.1:0
    expect_output 'Hello, World!' "http://$address/"
    expect_output 78498 "http://$address/primes/1000000"
    expect_output 0 "http://$address/primes/2"
    for number in -1 1x 10000001 99999999999999999999; do
        expect_output 'N must be a number from 0 to 10000000' "http://$address/primes/$number"
    done
    kill "$pid"
    wait "$pid"
}

test_wrk_reports_no_error() {
    require_program wrk wrk
    start_server "$temp_dir/log" ${EMULATOR:-} "$hello" -j 2 127.0.0.1:0
    wrk -t 1 -c 50 -d 1 --timeout 30 "http://$address/" >"$temp_dir/out"
    expect_line '^ *[1-9][0-9]* requests in' "$temp_dir/out"
    ! grep -E 'Socket errors|Non-2xx' "$temp_dir/out" || fail 'wrk reported errors'
}

test_curl() {
    require_program curl curl
    start_test_site
    check_site "http://$address"

    # curl waits for "100 Continue", so a body that is too large is never sent.
    expect_output '413 0' -H 'Content-Length: 9999999' -H 'Expect: 100-continue' --expect100-timeout 30 \
        -d abc -o /dev/null -w '%{http_code} %{size_upload}' "http://$address/whole"
}

test_python() {
    require_program python3 python3
    start_test_site
    python3 tests/http/client.py "$port"
}

test_behind_nginx() {
    PATH=$PATH:/usr/sbin
    require_program curl curl
    require_program nginx nginx-light
    start_test_site
    cat >"$temp_dir/nginx.conf" <<END
daemon off; master_process off; pid nginx.pid; user $(id -un) $(id -gn);
events {}
http {
    access_log off; client_max_body_size 0;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path other;
    uwsgi_temp_path other; scgi_temp_path other;
    upstream site { server $address; keepalive 2; }
    server {
        listen unix:$temp_dir/socket;
        location /old/ { proxy_pass http://site/; }
        location /new/ {
            proxy_pass http://site/; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_request_buffering off; proxy_buffering off;
        }
    }
}
END
    start_background nginx -p "$temp_dir/" -c nginx.conf -e stderr 2>"$temp_dir/errors"
    wait_until run_curl --unix-socket "$temp_dir/socket" http://front/old/
    check_site http://front/old --unix-socket "$temp_dir/socket"
    check_site http://front/new --unix-socket "$temp_dir/socket"
    ! grep upstream "$temp_dir/errors" || fail 'nginx logged an upstream error'
}

test_node_parses_the_same_bodies() {
    require_program node nodejs
    start_test_site
    node tests/http/differential_framing.js "$port"
}

run_suite "$@"
