# The soak test and its servers: the examples' object files, linked with probe.c.

SOAK_SECONDS ?= 30
SEED ?= $(shell date +%s)

SOAK := $(BUILD)/tests/soak
SOAK_EXAMPLES := $(addprefix $(SOAK)/,echo proxy hello live)
SOAK_SERVERS := $(SOAK_EXAMPLES) $(SOAK)/chaos_server
SOAK_SOURCES := $(filter-out %/probe.c %/chaos_server.c,$(wildcard tests/soak/*.c))
SOAK_NEEDS := $(SOAK)/soak $(SOAK_SERVERS) \
	$(if $(and $(HAVE_OPENSSL),$(shell command -v openssl)),$(BUILD)/tests/tls/certificates/stamp)

TEST_NEEDS += $(SOAK_NEEDS)

.PHONY: soak

# With 22 processes, AddressSanitizer's default quarantine would use gigabytes.
soak: export ASAN_OPTIONS ?= quarantine_size_mb=32
soak: $(SOAK_NEEDS) ## stress the example servers for SOAK_SECONDS; SEED=N, T=REGEX
	@$(SOAK)/soak $(call quote,$(SOAK_SECONDS)) $(call quote,$(SEED)) $(call quote,$(T))

$(call objects,$(SOAK_SOURCES)): ST_CPPFLAGS += -Itls
$(SOAK)/soak: $(call objects,$(SOAK_SOURCES) tests/support.c)
$(SOAK)/soak $(SOAK)/proxy: $(PROXY_TLS)
$(SOAK)/soak $(SOAK)/proxy: LDLIBS += $(st-tls_LIBS)

$(SOAK_EXAMPLES): $(SOAK)/%: $(BUILD)/obj/examples/%.o
$(SOAK)/live: $(LIVE_OBJECTS)
$(SOAK)/chaos_server: $(call objects,tests/soak/chaos_server.c)
$(SOAK_SERVERS): $(call objects,tests/soak/probe.c)
$(SOAK_SERVERS): LDLIBS += -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc

# libst.a is repeated after the sibling archive that depends on it.
$(SOAK)/soak $(SOAK_SERVERS): $(BUILD)/libst.a
	@mkdir -p $(@D)
	$(LINK) $(BUILD)/libst.a
