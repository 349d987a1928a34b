# The proxy versus HAProxy, and TLS echo versus Go. Their load generator needs OpenSSL.

TLS_BENCH := $(BUILD)/bench/tls

ifeq ($(TLS_LACKS),)
BENCH_PROGRAMS += $(addprefix $(TLS_BENCH)/,echo-static echo-shared load-static with_backend-static)
BENCH_PROGRAMS += $(BUILD)/bench/examples/proxy-shared $(TLS_CERTIFICATES)
BENCH_PROGRAMS += $(if $(HAVE_GO),$(TLS_BENCH)/echo_go)
endif

$(TLS_BENCH)/echo-shared $(BUILD)/bench/examples/proxy-shared: $(BUILD)/libst-tls.so.1
$(TLS_BENCH)/echo-static $(TLS_BENCH)/load-static: $(BUILD)/libst-tls.a
$(TLS_BENCH)/echo-static $(TLS_BENCH)/load-static: LDLIBS += $(st-tls_LIBS)
