# scripts/card runs this, and names the output directory.
OUT ?= ../../target/simulator
CARDS = mlx5 mlx5-ib efa
override CFLAGS = -O2 -g -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Wno-parentheses -Iinclude
LIBRARY = $(OUT)/libqpair_sim.so

all: $(LIBRARY) $(CARDS:%=$(OUT)/sysfs-%)

# The rename spares programs that are starting a half-written library.
$(LIBRARY): $(shell find src include -name '*.[ch]') Makefile
	$(CC) $(CFLAGS) -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -pthread \
		-Wl,-soname,$(@F) -o $@.new $(filter %.c,$^) -ldl
	mv $@.new $@

$(OUT)/sysfs-%: make-sysfs
	rm -rf $@.new && ./make-sysfs $* $@.new && rm -rf $@ && mv $@.new $@

$(OUT)/selftest-%: tests/%.c $(wildcard tests/*.h) | $(LIBRARY)
	$(CC) $(CFLAGS) -o $@ $< -libverbs $(or $(LIBRARIES),-l$* $(LIBRARY))

$(OUT)/selftest-doorbells: LIBRARIES = -lmlx5 -pthread $(LIBRARY)
$(OUT)/selftest-fabric: LIBRARIES = -lefa
$(OUT)/selftest-cm: LIBRARIES = -lrdmacm

$(OUT)/srq_race: cases/srq_race.c tests/rig.h $(LIBRARY)
	$(CC) $(CFLAGS) -rdynamic -o $@ $< -libverbs -ldl $(LIBRARY)

selftests: $(patsubst tests/%.c,$(OUT)/selftest-%,$(wildcard tests/*.c))

# Only here is a warning an error, as a user's compiler may have more of them.
# cppcheck reads no system header, but must know the list macros.
lint:
	$(CC) $(CFLAGS) -Werror -fsyntax-only $(shell find src tests cases -name '*.c')
	cppcheck --quiet --error-exitcode=1 --enable=warning,portability,performance -Iinclude \
		--include=/usr/include/$(shell $(CC) -print-multiarch)/sys/queue.h src tests cases

.PHONY: all selftests lint
