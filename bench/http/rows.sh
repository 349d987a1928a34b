# shellcheck shell=sh
# The HTTP server's rows, in CPU time per request: the hello example, then uploads and files.

http=$BUILD/bench/http
pages=$http/pages

# write_request NAME LINE [HEADER...]: writes a request head to $pages/NAME.http.
write_request() {
    file=$pages/$1.http line=$2
    shift 2
    printf '%s\r\n' "$line HTTP/1.1" 'Host: localhost' "$@" '' >"$file"
}

mkdir -p "$pages"
echo 'Hello, World!' >"$pages/hello"
seq 1000000 | head -c 1024 >"$pages/small"
seq 1000000 | head -c 40960 >"$pages/medium"
seq 1000000 | head -c 170000 >"$pages/photo"
seq 1000000 | head -c 1048576 >"$pages/large"
write_request plain 'GET /'
write_request close 'GET /' 'Connection: close'
write_request browser 'GET /?from=search&words=green+threads%21' 'Connection: keep-alive' \
    'Cache-Control: max-age=0' 'Upgrade-Insecure-Requests: 1' \
    'User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0' \
    'Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8' \
    'Accept-Encoding: gzip, deflate, br, zstd' 'Accept-Language: en-GB,en;q=0.5' \
    'Referer: http://localhost/search?words=green+threads' 'Sec-Fetch-Dest: document' \
    'Sec-Fetch-Mode: navigate' 'Sec-Fetch-Site: same-origin' 'Sec-Fetch-User: ?1' \
    "Cookie: session=$(seq -s '' 60); theme=dark" 'Priority: u=0, i'
write_request small 'GET /files/small'
write_request medium 'GET /files/medium'
write_request photo 'GET /files/photo'
write_request large 'GET /files/large'
write_request post 'POST /upload' 'Content-Length: 1024'
cat "$pages/small" >>"$pages/post.http"
write_request chunks 'POST /upload' 'Transfer-Encoding: chunked'
awk 'BEGIN { for (i = 0; i < 64; i++) printf "1000\r\n%4096d\r\n", i; printf "0\r\n\r\n" }' \
    >>"$pages/chunks.http"

nginx="$BUILD/bench/on_port sh bench/http/nginx.sh $pages" go="$http/site_go $pages"

# compare_with_servers REQUEST BODY LOAD_ARGUMENTS [NGINX_FACTOR [GO_FACTOR]]
# Our servers' commands are in $static and $shared.
compare_with_servers() {
    load="$http/load $pages/$1.http $pages/$2 $3"
    add_contender static "$(make_server_cpu_command "$static" "$load")"
    add_contender shared "$(make_server_cpu_command "$shared" "$load")"
    peer nginx nginx-light "$(make_server_cpu_command "$nginx" "$load")"
    peer Go golang-go "$(make_server_cpu_command "$go" "$load")"
    for kind in static shared; do
        target $kind beats "${4:-}" nginx
        target $kind beats "${5:-}" Go
    done
    # In a bulk transfer, a varying share of the kernel's work is charged to the load generator.
    if [ "$2" = hello ] && [ "$1" != chunks ]; then
        peer 'bare epoll' - "$(make_server_cpu_command "$http/baseline $pages/$1.http $pages/$2" "$load")"
        show_ratio static 'bare epoll'
    fi
}

static="$BUILD/examples/hello 127.0.0.1:0" shared="$BUILD/bench/examples/hello-shared 127.0.0.1:0"

row hello ns 'HTTP, CPU per request: 100 connections'
compare_with_servers plain hello '100 1 20000' 1.2 3

row pipelined ns 'HTTP, CPU per request: pipelined 16 deep'
compare_with_servers plain hello '100 16 48000' 12

row browser ns "HTTP, CPU per request: a browser's 15 headers and a query"
compare_with_servers browser hello '100 1 10000'

row reconnect ns 'HTTP, CPU per request: one request per connection'
compare_with_servers close hello '50 1 3000'

row idle bytes 'HTTP, memory of a connection idle for 5 s, among 10,000'
rounds 1
load="$http/load $pages/plain.http $pages/hello 10000 idle"
add_contender static "$load '$static'"
add_contender shared "$load '$shared'"
peer Go golang-go "$load '$go'"
peer nginx nginx-light "$load '$nginx'"
target static under 500
target shared under 500
show_ratio static nginx
show_ratio static Go

static="$http/site-static $pages" shared="$http/site-shared $pages"

row upload-small ns 'HTTP, CPU per request: 1 KiB uploaded'
compare_with_servers post hello '100 1 10000'

row upload-chunks ns 'HTTP, CPU per request: 256 KiB uploaded in 64 chunks'
compare_with_servers chunks hello '10 1 3000'

row file-small ns 'HTTP, CPU per request: a file of 1 KiB'
compare_with_servers small small '100 1 10000'

row file-medium ns 'HTTP, CPU per request: a file of 40 KiB'
compare_with_servers medium medium '50 1 4000'

row file-photo ns 'HTTP, CPU per request: a file of 170 KB'
compare_with_servers photo photo '20 1 2000'

row file-large ns 'HTTP, CPU per request: a file of 1 MiB'
compare_with_servers large large '10 1 600'

if [ ! -x "$http/tls_load" ]; then
    echo 'The HTTPS rows need libssl-dev and openssl.' >&2
    return
fi

# compare_over_tls REQUEST LOAD_ARGUMENTS
compare_over_tls() {
    load="$http/tls_load $pages/$1.http $pages/hello $2"
    pem=$BUILD/tests/tls/certificates/both.pem
    peer nginx nginx-light "$(make_server_cpu_command "$nginx $pem" "$load")"
    for kind in static shared; do
        add_contender $kind "$(make_server_cpu_command "$http/https-$kind $pem" "$load")"
        target $kind beats 1 nginx
    done
}

row https ns 'HTTPS, CPU per request: 100 connections'
compare_over_tls plain '100 1 10000'

row https-reconnect ns 'HTTPS, CPU per request: a full handshake for each'
compare_over_tls close '10 1 200'

row https-idle bytes 'HTTPS, memory of a connection idle for 5 s, among 2,000'
rounds 1
load="$http/tls_load $pages/plain.http $pages/hello 2000 idle"
add_contender static "$load '$http/https-static $pem'"
add_contender shared "$load '$http/https-shared $pem'"
peer nginx nginx-light "$load '$nginx $pem'"
target static under 16384
target shared under 16384
show_ratio static nginx
