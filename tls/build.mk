# libst-tls, where the headers of OpenSSL 3 or later are present. Older ones have no provider.h.

HAVE_OPENSSL := $(call have_header,openssl/provider.h)

ifneq ($(HAVE_OPENSSL),)
LIBRARIES += $(call library,st-tls)
PUBLIC_HEADERS += tls/st_tls.h
st-tls_LIBS := -lssl -lcrypto
$(BUILD)/libst-tls.a $(BUILD)/libst-tls.so.1: $(call objects,$(wildcard tls/*.c))
$(BUILD)/libst-tls.so.1: tls/exports.map
endif
