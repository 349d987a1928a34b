# Every tests/LAYER/NAME_fuzz.c is a target for libFuzzer, with NAME_fuzz.dict as its dictionary if
# there is one. It is linked with libst, tests/support.c and whatever its directory's build.mk adds to
# $(BUILD)/tests/LAYER/NAME_fuzz. The corpus and any crashing input are saved beside the program.

FUZZ_SECONDS ?= 60
FUZZ_CC ?= clang-22
FUZZ_BUILD ?= $(BUILD)/fuzz
FUZZ_TARGETS := $(basename $(wildcard tests/*/*_fuzz.c))

.PHONY: fuzz run-fuzzers $(FUZZ_TARGETS)

fuzz: ## run each fuzzer for FUZZ_SECONDS; needs clang 22
	@$(MAKE) --no-print-directory run-fuzzers BUILD=$(FUZZ_BUILD) CC=$(FUZZ_CC) CFLAGS=-O1 \
		EXTRA_CFLAGS='-g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'

run-fuzzers: $(FUZZ_TARGETS)

$(FUZZ_TARGETS): %: $(BUILD)/%
	@mkdir -p $<.corpus
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=60 -verbosity=0 -print_funcs=0 -print_final_stats=1 \
		-artifact_prefix=$<. $(addprefix -dict=,$(wildcard $@.dict)) $(FUZZ_OPTIONS) $<.corpus

$(BUILD)/tests/%_fuzz: $(BUILD)/obj/tests/%_fuzz.o \
		$(call objects,tests/fuzz/harness.c tests/support.c) $(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK) -fsanitize=fuzzer
