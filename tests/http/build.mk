# Every C program here links the test site, fixture.c.

HTTP_TESTS := $(BUILD)/tests/http

TEST_NEEDS += $(HTTP_TESTS)/server

$(filter $(HTTP_TESTS)/%,$(TEST_PROGRAMS)) $(HTTP_TESTS)/server $(HTTP_TESTS)/request_fuzz: \
		$(call objects,tests/http/fixture.c)

$(HTTP_TESTS)/server: $(call objects,tests/http/server.c $(wildcard tests/*.c)) $(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK)

TEST_PROGRAMS += $(HTTP_TESTS)/exception_test
TEST_MISSING += $(if $(filter core/exception_test:%,$(TEST_MISSING)),http/exception_test:g++)
$(HTTP_TESTS)/exception_test: LINK = $(CXX) $(ST_LDFLAGS) -o $@ $^ $(LDLIBS)
