# Builds and runs a subset of the suites, for one configuration of .ci/run.
#   SUITE_DIRECTORIES   the directories of tests/ to run; by default, those that need only libc
#   WITH_SCRIPTS=1      also run their shell suites

include Makefile

SUITE_DIRECTORIES := core debug ports flow net http live $(if $(HOOK_BUILDS),hook)

# The hook suites that need a third-party library, such as hook/curl_test, run only natively.
THIRD_PARTY_SUITES := $(patsubst tests/%.mk,%,$(shell grep -l hook_needs tests/hook/*_test.mk))
select_built = $(filter-out $(THIRD_PARTY_SUITES:%=$(BUILD)/tests/%), \
	$(filter $(SUITE_DIRECTORIES:%=$(BUILD)/tests/%/%),$(1)))

.PHONY: build-suites run-suites

build-suites: all $(call select_built,$(TEST_BUILT) $(TEST_NEEDS))

run-suites: build-suites
	@sh tests/run $(call select_built,$(TEST_BUILT)) \
		$(if $(WITH_SCRIPTS),$(filter $(SUITE_DIRECTORIES:%=tests/%/%),$(TEST_SCRIPTS))) \
		$(filter-out $(THIRD_PARTY_SUITES:=:%),$(filter $(SUITE_DIRECTORIES:=/%),$(TEST_MISSING)))
