# The HTTP/1.1 server: part of libst.

SOURCES += $(wildcard http/*.c)
PUBLIC_HEADERS += http/st_http.h
EXPORTS += http/exports.map

# Exempts one symbol from -Bsymbolic-functions, so that st__get_server_handler() returns the address
# that the program uses.
$(BUILD)/libst.so.1: private ST_LDFLAGS += -Wl,--export-dynamic-symbol=st_http_serve
