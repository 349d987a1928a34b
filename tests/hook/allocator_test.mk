# The tests run this program again with LD_PRELOAD, so it is not part of shared_test.
