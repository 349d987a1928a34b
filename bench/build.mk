# The benchmarks, in a directory for each layer. README.md describes how to add one.

BENCH_PROGRAMS := $(BUILD)/bench/server_cpu $(BUILD)/bench/on_port
BENCH_HELPERS := $(call objects,bench/bench.c bench/child.c)

# Rows run, and are published, in this order: the example servers first.
SERVER_ROWS := $(patsubst %,bench/%/rows.sh,http live tls)
BENCH_ROWS := $(SERVER_ROWS) $(filter-out $(SERVER_ROWS),$(sort $(wildcard bench/*/rows.sh)))

# The peers in this conda environment take precedence over the system's.
PEERS_PREFIX ?= $(BUILD)/peers
PEER_PACKAGES := 'go-nocgo>=1.26' 'nginx>=1.31' 'libuv>=1.52' 'libboost-devel>=1.91'
PEERS := $(abspath $(PEERS_PREFIX))
BENCH_PATH = PATH=$(call quote,$(PEERS)/sbin:$(PEERS)/go/bin):"$$PATH":/usr/sbin

ifneq ($(wildcard $(PEERS)/conda-meta),)
PEER_CPPFLAGS := -isystem $(PEERS)/include
PEER_LDFLAGS := -L$(PEERS)/lib -Wl,-rpath,$(PEERS)/lib
# conda-forge has no static Boost.
boost_library = -lboost_$(1)
have_boost = yes
else
boost_library = -l:libboost_$(1).a
have_boost = $(wildcard $(shell $(CXX) -print-file-name=libboost_$(1).a 2>/dev/null))
endif

# Detecting the peers is slow, so other targets skip it.
ifneq ($(findstring bench,$(MAKECMDGOALS)),)
HAVE_GO := $(shell $(BENCH_PATH); command -v go)
HAVE_LIBUV := $(or $(wildcard $(PEERS)/include/uv.h),$(call have_header,uv.h))
include $(wildcard bench/*/build.mk)
endif

.PHONY: bench bench-peers bench-publish bench-scale bench-programs check-bench-environment

# Since 1.24 Go listens with Multipath TCP by default, which no other contender pays for.
bench: bench-programs ## compare speed with the installed peers; B=REGEX selects rows
	@$(BENCH_PATH) GODEBUG=multipathtcp=0 BUILD='$(BUILD)' B='$(value B)' sh bench/compare $(BENCH_ROWS)
	@$(if $(value B),:,BUILD='$(BUILD)' sh bench/publish)

bench-peers: ## install the latest Go, nginx, libuv and Boost for the benchmarks, with micromamba
	micromamba create --yes --prefix $(PEERS) --override-channels --channel conda-forge $(PEER_PACKAGES)

bench-publish: ## write each row's latest result to docs/performance.md
	@BUILD='$(BUILD)' sh bench/publish

bench-scale: $(SCALE_PROGRAMS) ## time each fast path at sizes from one to a million
	@BUILD='$(BUILD)' B='$(value B)' sh bench/scale/table

# Names the machine and the peers' versions. It is rewritten, and the peers rebuilt, if they change.
BENCH_ENVIRONMENT := $(BUILD)/bench/environment.txt

bench-programs: all $(BENCH_PROGRAMS) $(BENCH_ENVIRONMENT)

$(BENCH_ENVIRONMENT): check-bench-environment
	@mkdir -p $(@D)
	@$(BENCH_PATH) CC='$(CC)' sh bench/describe_environment $(PEER_CPPFLAGS) >$@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

$(call objects,$(wildcard bench/*/*_uv.c)): $(BENCH_ENVIRONMENT)
$(BUILD)/obj/bench/%_uv.o $(BUILD)/bench/%_boost: private ST_CPPFLAGS += $(PEER_CPPFLAGS) -fno-plt
$(BUILD)/bench/%_uv $(BUILD)/bench/%_boost: private ST_LDFLAGS += $(PEER_LDFLAGS)

# DT_RPATH takes precedence over LD_LIBRARY_PATH, so no other libst.so.1 can be loaded.
LINK_RUN_PATH = $(CC) $(ST_LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.so.1,$^) $(LDLIBS) \
	-Wl,--disable-new-dtags,-rpath,$(abspath $(BUILD))

# libst.a comes last, after any sibling archive that calls it.
$(BUILD)/bench/%-static: $(BUILD)/obj/bench/%.o $(BENCH_HELPERS) $(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK) $(BUILD)/libst.a

$(BUILD)/bench/%-shared: $(BUILD)/obj/bench/%.o $(BENCH_HELPERS) $(BUILD)/libst.so.1
	@mkdir -p $(@D)
	$(LINK_RUN_PATH)

$(BUILD)/bench/examples/%-shared: $(BUILD)/obj/examples/%.o $(BUILD)/libst.so.1
	@mkdir -p $(@D)
	$(LINK_RUN_PATH)

$(BUILD)/bench/%: bench/%.go $(BENCH_ENVIRONMENT)
	$(BENCH_PATH) go build -o $@ $<

$(BUILD)/bench/%: bench/%.cc $(BENCH_HELPERS) $(BENCH_ENVIRONMENT)
	@mkdir -p $(@D)
	$(CXX) $(ST_CPPFLAGS) -DNDEBUG $(ST_CXXFLAGS) $(ST_LDFLAGS) -o $@ $< $(BENCH_HELPERS) $(LDLIBS)

$(BUILD)/bench/%: $(BUILD)/obj/bench/%.o $(BENCH_HELPERS)
	@mkdir -p $(@D)
	$(LINK)
