# Builds the libraries. Each directory adds its rules in a build.mk; `make help` lists the targets.

VERSION := 2.1.0

# Not taken from the environment, where the name has other uses: `make clean` removes this directory.
BUILD := build
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g
CLANG_FORMAT ?= clang-format-22
CLANG_TIDY ?= clang-tidy-22

WARNINGS = -Wall -Wextra -Wshadow $(if $(WERROR),-Werror)
ST_CPPFLAGS = -D_GNU_SOURCE $(addprefix -I,$(sort $(dir $(PUBLIC_HEADERS)))) $(CPPFLAGS)
ST_CFLAGS = -std=c23 $(WARNINGS) -Wstrict-prototypes -Wmissing-prototypes \
	-fstack-clash-protection -ftls-model=initial-exec $(CFLAGS) $(EXTRA_CFLAGS)
ST_CXXFLAGS = -std=c++23 $(WARNINGS) -fstack-clash-protection $(CXXFLAGS) $(EXTRA_CFLAGS)
ST_LDFLAGS = -pthread $(CFLAGS) $(EXTRA_CFLAGS) $(LDFLAGS)

# One set of objects serves the archive and the shared library. With initial-exec TLS and calls
# bound inside the library, position independence has negligible cost. -fexceptions lets a C++
# exception propagate from a callback, which link-time optimization would otherwise rule out.
LIBRARY_CFLAGS = -fPIC -fno-plt -fno-semantic-interposition -fasynchronous-unwind-tables -fexceptions

# nodelete: signal, fork and thread-exit handlers point into the library, so dlclose must keep it.
LINK_SHARED = $(CC) -shared -Wl,-soname,$(@F) -Wl,-Bsymbolic-functions -Wl,-z,nodelete,-z,now \
	$(addprefix -Xlinker --version-script=,$(filter %.map,$^)) $(ST_LDFLAGS) \
	-o $@ $(filter %.o,$^) $(filter %.so.1,$^) $($(@F:lib%.so.1=%)_LIBS)
LINK = $(CC) $(ST_LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(LDLIBS)

quote = '$(subst ','\'',$(1))'
objects = $(patsubst %,$(BUILD)/obj/%.o,$(basename $(1)))
library = $(addprefix $(BUILD)/lib$(1),.a .so.1 .so)
have_header = $(shell $(CC) $(CPPFLAGS) -E -include $(1) -xc /dev/null >/dev/null 2>&1 && echo yes)

# A layer's build.mk adds to these, which installation and the export tests read.
#
# A sibling library libst-NAME is in the directory NAME, with one public header, st_NAME.h. It adds
# nothing to SOURCES or EXPORTS, and nothing at all where it cannot be built. It declares:
#
#   LIBRARIES += $(call library,st-tls)
#   PUBLIC_HEADERS += tls/st_tls.h
#   st-tls_LIBS := -lssl -lcrypto        its link dependencies besides libst, if any
#   $(BUILD)/libst-tls.a $(BUILD)/libst-tls.so.1: $(call objects,$(wildcard tls/*.c))
#   $(BUILD)/libst-tls.so.1: tls/exports.map
#
# The core's files are listed without a wildcard, since users often save a test program beside them.
SOURCES := event.c io.c key.c sched.c sync.c md.S $(wildcard core/*.c core/*/*.c)
EXPORTS := exports.map
PUBLIC_HEADERS := st.h
LIBRARIES := $(call library,st)

.PHONY: all libraries lint format clean help
.SUFFIXES:
.SECONDARY:
.DELETE_ON_ERROR:

all: libraries examples ## build the libraries and the examples

include $(wildcard $(addsuffix /build.mk,flow net http tls hook examples tests bench tools))

SIBLINGS := $(patsubst $(BUILD)/libst-%.a,%,$(filter $(BUILD)/libst-%.a,$(LIBRARIES)))

libraries: $(LIBRARIES) ## build only the libraries

# Every object depends on this file, which is rewritten when the tools or their flags change.
# Its recipe runs first, so that an unsupported compiler or CPU produces exactly one error.
SETTINGS := $(filter-out -Werror,$(CC) $(ST_CFLAGS) $(CXX) $(ST_CXXFLAGS) $(LIBRARY_CFLAGS) \
	$(CPPFLAGS) $(AR) $(LDFLAGS) $(LDLIBS))
ifneq ($(SETTINGS),$(shell cat $(BUILD)/settings 2>/dev/null))
.PHONY: $(BUILD)/settings
endif

$(BUILD)/settings:
	@$(CC) $(CPPFLAGS) -E tools/check_compiler.h >/dev/null
	@$(CC) $(CPPFLAGS) $(CFLAGS) $(EXTRA_CFLAGS) -E md.S >/dev/null
	@mkdir -p $(@D)
	@printf '%s\n' $(call quote,$(SETTINGS)) >$@

$(call objects,$(SOURCES)): ST_CFLAGS += $(LIBRARY_CFLAGS)
$(SIBLINGS:%=$(BUILD)/obj/%/%.o): ST_CFLAGS += $(LIBRARY_CFLAGS)

$(BUILD)/libst.a: $(call objects,$(filter-out core/weak_unwinder.c,$(SOURCES)))

$(BUILD)/libst.so.1: $(call objects,$(SOURCES)) $(EXPORTS)
	$(LINK_SHARED) -Wl,--wrap=__gcc_personality_v0,--wrap=_Unwind_Resume

# A sibling needs the libst of its own release, which is in the same directory.
$(BUILD)/libst-%.so.1: $(BUILD)/libst.so.1
	$(LINK_SHARED) -Wl,-rpath,'$$ORIGIN'

$(BUILD)/%.a:
	rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/%.so: $(BUILD)/%.so.1
	ln -sf $(<F) $@

$(BUILD)/obj/%.o: %.c $(BUILD)/settings
	@mkdir -p $(@D)
	$(CC) $(ST_CPPFLAGS) $(ST_CFLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/obj/%.o: %.cc $(BUILD)/settings
	@mkdir -p $(@D)
	$(CXX) $(ST_CPPFLAGS) $(ST_CXXFLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/obj/%.o: %.S $(BUILD)/settings
	@mkdir -p $(@D)
	$(CC) $(ST_CPPFLAGS) $(CFLAGS) $(EXTRA_CFLAGS) -MMD -MP -c -o $@ $<

-include $(wildcard $(addprefix $(BUILD)/obj/,*.d */*.d */*/*.d))

CODE ?= $(filter-out $(BUILD)/%,$(wildcard $(addsuffix /*.[ch],. * */*) $(addsuffix /*.cc,. * */*)))

lint: $(addprefix tidy/,$(filter %.c %.cc,$(CODE))) ## check with clang-format and clang-tidy
	$(CLANG_FORMAT) --dry-run --Werror $(CODE)

tidy/%:
	@$(CLANG_TIDY) --quiet $* -- $(ST_CPPFLAGS) $(TIDY_FLAGS) \
		$(if $(filter %.cc,$*),-std=c++23,-std=c23) -fno-caret-diagnostics

format: ## rewrite the code with clang-format
	$(CLANG_FORMAT) -i $(CODE)

clean: ## remove the build output
	rm -rf $(BUILD) LINUX_*_DBG LINUX_*_OPT obj

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(filter-out %.d,$(MAKEFILE_LIST)) | expand -t 18
