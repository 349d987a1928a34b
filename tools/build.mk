# Installation, the source tarball, and the make targets of State Threads 1.9.

PREFIX ?= /usr/local
LIBDIR ?= lib
INCLUDEDIR ?= include

TARBALL := $(BUILD)/libst-$(VERSION).tar.gz

.PHONY: install uninstall dist $(TARBALL) linux-debug linux-optimized legacy-layout

INSTALLER = $(foreach name,VERSION BUILD DESTDIR PREFIX LIBDIR INCLUDEDIR PUBLIC_HEADERS, \
	$(name)=$(call quote,$($(name)))) sh tools/install.sh $@ \
	$(foreach name,$(SIBLINGS),st-$(name) $(call quote,$(st-$(name)_LIBS)))

install: libraries ## install under PREFIX (/usr/local); also LIBDIR, INCLUDEDIR and DESTDIR
	@$(INSTALLER)

uninstall: ## remove the installed files
	@$(INSTALLER)

dist: $(TARBALL) ## archive the sources as build/libst-VERSION.tar.gz

# A copy extracted from a tarball, or vendored in another repository, has no commit to archive.
$(TARBALL):
	@mkdir -p $(@D)
ifneq ($(wildcard .git),)
	git archive --prefix=libst-$(VERSION)/ -o $@ HEAD
else
	tar -czf $@ --owner=0 --group=0 --transform='s,^\.,libst-$(VERSION),S' --anchored \
		--exclude='./build*' --exclude='./LINUX_*' --exclude=./obj --exclude=./$(@D) .
endif

# Both are optimized and both carry debugging information, because projects such as SRS ship the
# output of linux-debug. EXTRA_CFLAGS=-O0 overrides that.
linux-debug: ## build libst in LINUX_*_DBG, as State Threads does; STATIC_ONLY=yes
	$(MAKE) legacy-layout BUILD=LINUX_$(shell uname -r)_DBG

linux-optimized: ## the same, in LINUX_*_OPT
	$(MAKE) legacy-layout BUILD=LINUX_$(shell uname -r)_OPT

legacy-layout: $(if $(filter yes,$(STATIC_ONLY)),$(BUILD)/libst.a,$(call library,st))
	cp -fp $(filter-out $(SIBLINGS:=/%),$(PUBLIC_HEADERS)) $(BUILD)
	$(if $(filter yes,$(STATIC_ONLY)),rm -f $(BUILD)/libst.so $(BUILD)/libst.so.1)
	ln -sfn $(BUILD) obj
