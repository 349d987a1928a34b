# The proxy links libst-tls if it is built, and otherwise stubs that report the missing package.

PROXY_TLS := $(if $(HAVE_OPENSSL),$(BUILD)/libst-tls.a,$(call objects,examples/without/tls.c))

$(call objects,examples/chat.c examples/proxy.c examples/without/tls.c): ST_CPPFLAGS += -Itls
$(BUILD)/examples/proxy: $(PROXY_TLS)
$(BUILD)/examples/proxy: LDLIBS += $(st-tls_LIBS)

# The chat server requires TLS.
EXAMPLES_MISSING += $(if $(HAVE_OPENSSL),,chat)

$(BUILD)/examples/chat: $(BUILD)/libst-tls.a
$(BUILD)/examples/chat: LDLIBS += $(st-tls_LIBS)
