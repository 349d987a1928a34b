# shellcheck shell=sh
# Executes a single-process nginx that listens on $PORT.
#
#   nginx.sh DIRECTORY [PEM]    PEM enables TLS

# Like libst-tls, it has no session cache and issues one session ticket.
tls=${2:+"ssl; ssl_certificate $(realpath "$2"); ssl_certificate_key $(realpath "$2");
        ssl_protocols TLSv1.3; ssl_conf_command NumTickets 1"}

# tcp_nopush is on only where it makes nginx faster.
cat >"$1/nginx.conf" <<END
daemon off; master_process off; pid nginx.pid; user $(id -un) $(id -gn);
events { worker_connections 11000; }
http {
    access_log off; server_tokens off; default_type text/plain;
    keepalive_requests 1000000000; open_file_cache max=10;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {
        listen 127.0.0.1:$PORT backlog=4096 $tls;
        location = / { return 200 "Hello, World!\n"; }
        location = /upload { return 200 "Hello, World!\n"; }
        location = /files/small { alias small; }
        location = /files/medium { alias medium; sendfile on; tcp_nopush on; }
        location = /files/photo { alias photo; sendfile on; tcp_nopush on; }
        location = /files/large { alias large; sendfile on; }
    }
}
END
cd "$1" && exec nginx -p ./ -c nginx.conf -e stderr
