# SPDX-License-Identifier: GPL-2.0
# Builds libepti-survey.so into $(O), from the extension's parsers and this directory.
# LINUX_SOURCE is a Linux 6.12 tree, which has the instruction decoder.

O ?= ../../build/survey
LINUX_SOURCE ?= /usr/src/linux-source-6.12
CFLAGS ?= -O2

include ../eptI/Makefile

SOURCES := $(wildcard $(epti-parsers:%.o=../eptI/%.[cS]) *.c)

# Linux's tools/ has user-space versions of its headers, except for descriptor layouts.
# decoder.c names the decoder relative to its own location in a Linux tree.
INCLUDES := -I../eptI -I$(O) -idirafter $(LINUX_SOURCE)/arch/x86/include \
	$(addprefix -isystem$(LINUX_SOURCE)/,tools/include tools/arch/x86/include arch/x86/kvm/vmx)
FLAGS := -std=gnu11 -Wall -fno-strict-aliasing -DCONFIG_X86_64 -fPIC -fvisibility=hidden

$(O)/libepti-survey.so: $(SOURCES) $(wildcard *.h ../eptI/*.h) $(O)/inat-tables.c Makefile
	$(CC) $(FLAGS) $(INCLUDES) $(CPPFLAGS) $(CFLAGS) -D__ASSEMBLY__ -c -o $(O)/templates.o \
		$(filter %.S,$(SOURCES))
	$(CC) $(FLAGS) $(INCLUDES) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -shared -o $@ \
		-Wl,-z,defs,-z,noexecstack,-Bsymbolic $(filter %.c,$(SOURCES)) $(O)/templates.o

$(O)/inat-tables.c: $(addprefix $(LINUX_SOURCE)/arch/x86/, \
		tools/gen-insn-attr-x86.awk lib/x86-opcode-map.txt)
	mkdir -p $(O)
	awk -f $^ > $@

.DELETE_ON_ERROR:
