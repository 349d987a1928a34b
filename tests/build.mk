# The test suites, in a directory for each layer. Every NAME_test.c and NAME_test.sh there is a suite.
# A directory's build.mk may add to what they link, and to these lists:
#   TEST_PROGRAMS   suites to build and run
#   TEST_NEEDS      other targets to build first
#   TEST_MISSING    LAYER/NAME_test:PACKAGE for each suite that this machine cannot build

TEST_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/*/*_test.c))
TEST_SCRIPTS := $(wildcard tests/*/*_test.sh)
TEST_NEEDS :=
TEST_MISSING :=

include $(wildcard tests/*/build.mk)

TEST_BUILT := $(filter-out $(addprefix $(BUILD)/tests/,$(subst :, ,$(TEST_MISSING))),$(TEST_PROGRAMS))

.PHONY: test test-programs

test: test-programs ## run the tests; T=REGEX selects them by name
	@BUILD='$(BUILD)' CC='$(CC)' CXX='$(CXX)' sh tests/run $(TEST_BUILT) $(TEST_SCRIPTS) $(TEST_MISSING)

test-programs: all $(TEST_BUILT) $(TEST_NEEDS)

$(BUILD)/tests/%_test: $(BUILD)/obj/tests/%_test.o $(call objects,$(wildcard tests/*.c)) $(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK)
