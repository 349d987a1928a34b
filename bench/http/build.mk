# The HTTP servers and their load generator.

HTTP_BENCH := $(BUILD)/bench/http

BENCH_PROGRAMS += $(addprefix $(HTTP_BENCH)/,load baseline site-static site-shared)
BENCH_PROGRAMS += $(BUILD)/bench/examples/hello-shared $(if $(HAVE_GO),$(HTTP_BENCH)/site_go)

ifeq ($(TLS_LACKS),)
BENCH_PROGRAMS += $(addprefix $(HTTP_BENCH)/,tls_load https-static https-shared) $(TLS_CERTIFICATES)
endif

$(HTTP_BENCH)/load: $(call objects,bench/http/transport_plain.c)

$(HTTP_BENCH)/tls_load: $(call objects,bench/http/load.c bench/http/transport_tls.c) $(BENCH_HELPERS)
	@mkdir -p $(@D)
	$(LINK)

$(HTTP_BENCH)/https-shared: $(BUILD)/libst-tls.so.1
$(HTTP_BENCH)/https-static: $(BUILD)/libst-tls.a
$(HTTP_BENCH)/https-static $(HTTP_BENCH)/tls_load: LDLIBS += $(st-tls_LIBS)
