# The benchmarks of libst-hook, where that is built.

ifneq ($(HOOK_BUILDS),)
HOOK_BENCH := $(addprefix $(BUILD)/bench/hook/,calls echo locks $(if $(call have_header,hiredis/hiredis.h),redis))

BENCH_PROGRAMS += $(HOOK_BENCH:=-static) $(HOOK_BENCH:=-shared)
BENCH_PROGRAMS += $(foreach peer,_pthreads _epoll,$(addsuffix $(peer),$(filter %/redis,$(HOOK_BENCH))))

$(HOOK_BENCH:=-static): $(BUILD)/libst-hook.a
$(HOOK_BENCH:=-shared): $(BUILD)/libst-hook.so.1
$(BUILD)/bench/hook/redis%: LDLIBS += -lhiredis
endif
