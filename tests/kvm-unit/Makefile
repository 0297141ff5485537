# Builds the flat multiboot images into $(O).
O ?= ../../build/kvm-unit

FLAGS := -std=gnu23 -O2 -Wall -Werror -Wno-array-bounds -ffreestanding -fno-pie \
	-mgeneral-regs-only -fno-stack-protector -fcf-protection=none \
	-Ilib -I../../lab/guest -I../../kvm/eptI
FLAGS64 := $(FLAGS) -mcmodel=kernel -mno-red-zone
LINK := -nostdlib -static -no-pie -Wl,--build-id=none

HEADERS := Makefile $(wildcard lib/*.h lib/*.inc) ../../lab/guest/oracle.h ../../kvm/eptI/abi.h
LIB := $(patsubst lib/%,$(O)/%.o,$(filter-out %.lds.S,$(wildcard lib/*.[cS])))

all: $(patsubst %.c,$(O)/%.flat,$(wildcard *.c))

$(O)/unsupported32.flat: unsupported32.c lib/report.c $(O)/flat32.lds $(HEADERS)
	$(CC) $(FLAGS) -m32 $(LINK) -T $(O)/flat32.lds -o $@ $< lib/report.c

$(O)/%.flat: %.c $(LIB) $(O)/flat.lds $(HEADERS)
	$(CC) $(FLAGS64) $(LINK) -T $(O)/flat.lds -o $@ $< $(LIB)

$(O)/%.o: lib/% $(HEADERS) | $(O)
	$(CC) $(FLAGS64) -c -o $@ $<

$(O)/%.lds: lib/%.lds.S $(HEADERS) | $(O)
	$(CC) -E -P -o $@ $<

$(O):
	mkdir -p $@

.PHONY: all
.SECONDARY:
