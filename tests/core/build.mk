$(BUILD)/tests/core/thread_test: LDLIBS += -lm

TEST_PROGRAMS += $(BUILD)/tests/core/exception_test
TEST_MISSING += $(shell $(CXX) -E -include exception -xc++ /dev/null >/dev/null 2>&1 || \
	echo core/exception_test:g++)
$(BUILD)/tests/core/exception_test: LINK = $(CXX) $(ST_LDFLAGS) -o $@ $^ $(LDLIBS)

DIFFERENTIAL_PROGRAMS := $(addprefix $(BUILD)/tests/core/,random_program wait_outcomes)
TEST_NEEDS += $(DIFFERENTIAL_PROGRAMS)
$(DIFFERENTIAL_PROGRAMS): $(BUILD)/%: $(BUILD)/obj/%.o $(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK)
