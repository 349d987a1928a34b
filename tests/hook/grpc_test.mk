TEST_MISSING += $(call hook_needs,grpc,grpc/status.h,libgrpc++-dev)
$(HOOK_TESTS)/grpc_test: LDLIBS += -lgrpc++ -lgrpc -lgpr -labsl_synchronization
