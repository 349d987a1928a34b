# The suites of libst-hook. Every NAME_test.c and NAME_test.cc here is linked with the archive.
#
# A suite that needs more has a NAME_test.mk, which may use HOOK_TESTS, hook_needs and HOOK_SERVER.
# The C suites without one are also linked together, with the shared library, as shared_test, so
# their test names must be distinct.

HOOK_TESTS := $(BUILD)/tests/hook
HOOK_CXX_TESTS := $(patsubst %.cc,$(BUILD)/%,$(wildcard tests/hook/*_test.cc))
TEST_PROGRAMS += $(HOOK_CXX_TESTS) $(HOOK_TESTS)/shared_test

ifeq ($(HOOK_BUILDS),)
TEST_MISSING += $(patsubst $(BUILD)/tests/%,%:glibc,$(filter $(HOOK_TESTS)/%,$(TEST_PROGRAMS)))
else

# hook_needs SUITE HEADER PACKAGE: the TEST_MISSING entry for SUITE if HEADER is not installed.
hook_needs = $(if $(call have_header,$(2)),,hook/$(1)_test:$(3))
HOOK_SERVER := $(call objects,tests/hook/server.c)

HOOK_SUITE_MAKEFILES := $(wildcard tests/hook/*_test.mk)
include $(HOOK_SUITE_MAKEFILES)

ifneq ($(filter core/exception_test:%,$(TEST_MISSING)),)
TEST_MISSING += $(HOOK_CXX_TESTS:$(BUILD)/tests/%=%:g++)
endif

$(filter-out %/shared_test,$(filter $(HOOK_TESTS)/%,$(TEST_PROGRAMS))): $(BUILD)/libst-hook.a
$(HOOK_TESTS)/%_test: LINK = $(HOOK_LINKER) $(ST_LDFLAGS) -o $@ $(filter %.o,$^) \
	$(BUILD)/libst-hook.a $(BUILD)/libst.a $(LDLIBS)
HOOK_LINKER = $(if $(filter $(HOOK_CXX_TESTS),$@),$(CXX),$(CC))

$(HOOK_TESTS)/shared_test: $(call objects,$(wildcard tests/*.c) \
		$(filter-out $(HOOK_SUITE_MAKEFILES:.mk=.c),$(wildcard tests/hook/*_test.c))) \
		$(BUILD)/libst-hook.so.1 $(BUILD)/libst.so.1
	@mkdir -p $(@D)
	$(LINK_RUN_PATH)
endif
