# shellcheck shell=sh
# The proxy example versus HAProxy, and a TLS echo server versus Go's, in CPU time per request.

tls=$BUILD/bench/tls
keys=$BUILD/tests/tls/certificates

if [ ! -x "$tls/load-static" ]; then
    echo 'The proxy and TLS rows need libssl-dev and openssl.' >&2
    return
fi

# compare_with_haproxy MODE CONNECTIONS SIZE REQUESTS [PEM]: with PEM, the proxies terminate TLS.
compare_with_haproxy() {
    load="$tls/load-static $1 $2 $3 $4 ${5:+$keys/ca.crt}"
    with_backend="$tls/with_backend-static $3"
    options="--to BACKEND ${5:+--cert $5} 127.0.0.1:0"
    settings="PATH=\$PATH:/usr/sbin ${5:+PEM=$5} $([ "$3" -lt 16384 ] || echo BULK=1)"
    peer HAProxy haproxy "export $settings; command -v haproxy >/dev/null || exit 127; \
        $(make_server_cpu_command "$with_backend haproxy -db -f bench/tls/haproxy.cfg" "$load")"
    add_contender static "$(make_server_cpu_command "$with_backend $BUILD/examples/proxy $options" "$load")"
    add_contender shared "$(make_server_cpu_command "$with_backend $BUILD/bench/examples/proxy-shared $options" "$load")"
    target static within 1 HAProxy
    target shared within 1 HAProxy
}

row proxy-small ns 'Proxy, CPU per round trip: 64 bytes, 100 connections'
compare_with_haproxy keep 100 64 15000
row proxy-medium ns 'Proxy, CPU per round trip: 32 KiB, 20 connections'
compare_with_haproxy keep 20 32768 4000
row proxy-bulk ns 'Proxy, CPU per round trip: 4 MiB, 2 connections'
compare_with_haproxy keep 2 4194304 50
row proxy-reconnect ns 'Proxy, CPU per connection with one round trip'
compare_with_haproxy reconnect 20 64 1000
row proxy-tls-small ns 'TLS-terminating proxy, CPU per round trip: 64 bytes, 100 connections'
compare_with_haproxy keep 100 64 10000 "$keys/both.pem"
row proxy-tls-bulk ns 'TLS-terminating proxy, CPU per round trip: 4 MiB, 2 connections'
compare_with_haproxy keep 2 4194304 20 "$keys/both.pem"

# compare_with_go MODE CONNECTIONS SIZE REQUESTS BUFFER_SIZE
compare_with_go() {
    load="$tls/load-static $1 $2 $3 $4 $keys/ca.crt"
    arguments="$keys/server.crt $keys/server.key $5"
    peer Go golang-go "$(make_server_cpu_command "$tls/echo_go $arguments" "$load")"
    for kind in static shared; do
        add_contender $kind "$(make_server_cpu_command "$tls/echo-$kind $arguments" "$load")"
        target $kind beats 1 Go
    done
}

row echo-small ns 'TLS echo, CPU per request: 64 bytes, 100 connections'
compare_with_go keep 100 64 20000 2048
row echo-medium ns 'TLS echo, CPU per request: 4 KiB, 100 connections'
compare_with_go keep 100 4096 10000 8192
row echo-bulk ns 'TLS echo, CPU per request: 64 KiB, 10 connections'
compare_with_go keep 10 65536 2000 65536
row echo-handshake ns 'TLS echo, CPU per connection: a full handshake and one request'
compare_with_go reconnect 10 64 200 2048

# The HTTPS load generator sends a response as its request, and so accepts the echo.
printf 'HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok' >"$tls/message"
printf ok >"$tls/body"

row echo-idle bytes 'TLS echo, memory of a connection idle for 5 s, among 2,000'
rounds 1
load="$BUILD/bench/http/tls_load $tls/message $tls/body 2000 idle"
arguments="$keys/server.crt $keys/server.key 2048"
peer Go golang-go "$load '$tls/echo_go $arguments'"
for kind in static shared; do
    add_contender $kind "$load '$tls/echo-$kind $arguments'"
    target $kind under 16384
done
show_ratio static Go
