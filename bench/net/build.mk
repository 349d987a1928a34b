# Net's benchmarks, and those of its peers that are installed.

NET_BENCH := $(BUILD)/bench/net

BENCH_PROGRAMS += $(NET_BENCH)/lines_load-static
BENCH_PROGRAMS += $(foreach name,lines datagrams bursts file_read,$(NET_BENCH)/$(name)-static $(NET_BENCH)/$(name)-shared)

BENCH_PROGRAMS += $(if $(wildcard $(ST_PEER_DIR)/libst.so.1.9),$(NET_BENCH)/bursts-st-static)
$(NET_BENCH)/bursts-st-static: $(call objects,bench/net/bursts.c) $(BENCH_HELPERS) $(ST_PEER_DIR)/libst.a
	@mkdir -p $(@D)
	$(LINK) -Wl,-z,noexecstack

BENCH_PROGRAMS += $(if $(HAVE_LIBUV),$(NET_BENCH)/file_read_uv)
$(NET_BENCH)/file_read_uv: LDLIBS += -luv
