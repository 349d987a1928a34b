# All suites but the plain proxy's need OpenSSL: its headers, and its command to make certificates.

TLS_SUITES := $(filter-out %/proxy_test,$(filter $(BUILD)/tests/tls/%,$(TEST_PROGRAMS)))
TLS_CERTIFICATES := $(BUILD)/tests/tls/certificates/stamp
TLS_MISSING_PACKAGE := $(if $(HAVE_OPENSSL),$(if $(shell command -v openssl),,openssl),libssl-dev)

ifeq ($(TLS_MISSING_PACKAGE),)
TEST_NEEDS += $(TLS_CERTIFICATES)
else
TEST_MISSING += $(TLS_SUITES:$(BUILD)/tests/%=%:$(TLS_MISSING_PACKAGE))
endif

# The second libst.a follows the archive that calls it.
$(TLS_SUITES): $(call objects,tests/tls/fixture.c) $(BUILD)/libst-tls.a
$(TLS_SUITES): LDLIBS += $(BUILD)/libst.a $(st-tls_LIBS)

$(BUILD)/tests/tls/unwind_test: $(call objects,tests/tls/throw.cc)
$(BUILD)/tests/tls/unwind_test: LDLIBS += -lstdc++
$(BUILD)/obj/tests/tls/unwind_test.o: ST_CFLAGS += -fexceptions
TEST_MISSING += $(if $(TLS_MISSING_PACKAGE),,$(shell $(CXX) -E -include exception -xc++ /dev/null \
	>/dev/null 2>&1 || echo tls/unwind_test:g++))

$(BUILD)/tests/tls/name_parser_fuzz: $(call objects,tls/name_parser.c)

$(TLS_CERTIFICATES): tests/tls/certificates.sh
	sh $< $(@D)

TEST_NEEDS += $(BUILD)/tests/tls/proxy_without_tls

$(BUILD)/tests/tls/proxy_without_tls: $(call objects,examples/proxy.c examples/without/tls.c) \
		$(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK)
